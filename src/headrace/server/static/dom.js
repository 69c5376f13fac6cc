// Making elements. A string child is always a text node, so nothing here can become markup.

export const $ = (selector) => document.querySelector(selector);

/** `h("a.button", { href }, "Text")`. The properties may be left out, and so may a falsy child. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/** Unchanged text is left alone, which keeps the selection and spares screen readers. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** A function that has `paint` run once at the next frame, however often it is called. */
export function batched(paint) {
  let frame = 0;
  return () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      paint();
    });
  };
}

/** An event listener that shows why its action failed. */
export function reporting(action) {
  return async (...given) => {
    setText($("#problem"), "");
    try {
      await action(...given);
    } catch (error) {
      setText($("#problem"), error.message);
    }
  };
}

export function copyButton(text) {
  // Browsers have no clipboard for a page that is on plain HTTP and not on loopback.
  const button = h("button.copy.quiet", { hidden: !navigator.clipboard }, "Copy");
  button.onclick = reporting(async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  return button;
}
