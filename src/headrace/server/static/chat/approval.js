// The card that asks whether a tool may run.

import { h, reporting } from "../dom.js";
import { argumentList, visible } from "./arguments.js";

/** `answer(body)` sends the decision. The card stays until the events say that it has been made. */
export function approvalCard(request, answer) {
  const reason = h("input", { ariaLabel: "Why you deny it", placeholder: "Tell the model why (optional)" });
  const choice = (name, label, body) => {
    const onclick = reporting(async (event) => {
      // The second click of two would land on the next card.
      if (event.detail > 1 || choices.ariaBusy) return;
      choices.ariaBusy = true;
      await answer(body()).catch((error) => {
        choices.ariaBusy = null;
        throw error;
      });
    });
    return h(name, { onclick }, label);
  };
  const deny = choice("button", "Deny", () => ({ behavior: "deny", message: reason.value }));
  reason.onkeydown = ({ key, isComposing }) => {
    if (key === "Enter" && !isComposing) deny.click();
  };
  const scope = request.session_scope;
  const choices = h(
    "fieldset",
    choice("button.primary", "Allow once", () => ({ behavior: "allow" })),
    scope && choice("button", "Allow for this session", () => ({ behavior: "allow", for_session: true })),
    h("span", reason, deny),
  );
  return h(
    "section.approval",
    { ariaLabel: `Approval for ${request.tool_name}` },
    h(
      "h2",
      "Allow ",
      h("code", visible(request.tool_name)),
      request.agent && ` for the sub-agent ${request.agent}`,
      "?",
    ),
    request.reason && h("p", visible(request.reason)),
    argumentList(request.arguments),
    scope && h("p.scope", "Allowing it for this session covers ", h("strong", visible(scope)), "."),
    choices,
  );
}
