// A modal dialog. The browser keeps the focus inside it, and gives it back on closing.

import { h } from "./dom.js";

/** The heading takes the focus, so that a second Enter confirms nothing. */
export function openDialog(title, ...parts) {
  const heading = h("h2", { id: "dialog-title", tabindex: -1, autofocus: true }, title);
  const dialog = h("dialog", { "aria-labelledby": heading.id }, heading, parts);
  dialog.onclose = () => {
    dialog.remove();
    if (document.activeElement === document.body) document.querySelector("main").focus({ preventScroll: true });
  };
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}
