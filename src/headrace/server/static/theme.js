// Light, dark, or as the system has it. It runs before the first paint.

const THEMES = ["system", "light", "dark"];
const button = document.querySelector("#theme");

function apply(theme) {
  document.documentElement.dataset.theme = theme;
  button.lastElementChild.textContent = `Theme: ${theme}`;
  dispatchEvent(new Event("themechange"));
}

button.onclick = () => {
  const next = THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length];
  localStorage.setItem("headrace.theme", next);
  apply(next);
};
matchMedia("(prefers-color-scheme: dark)").onchange = () => dispatchEvent(new Event("themechange"));
apply(localStorage.getItem("headrace.theme") ?? "system");
