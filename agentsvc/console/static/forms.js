// Fields and forms. They are made once for a page, so no update touches what is typed.

import { queryOf } from "./api.js";
import { h } from "./dom.js";

export const TYPED = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

export const input = (label, name, value, attributes = {}) =>
  h("label", {}, label, h("input", { name, value, ...TYPED, ...attributes }));

/** `choices` are pairs of a value and its words. */
export function select(label, name, value, choices) {
  const options = choices.map(([each, words]) => h("option", { value: each, selected: each === value }, words));
  return h("label", {}, label, h("select", { name, "aria-label": label }, options));
}

/** `onValues` gets the fields by name, trimmed, with the button that was pressed. */
export function form(attributes, onValues, ...children) {
  function onsubmit(event) {
    event.preventDefault();
    const entries = [...new FormData(event.target, event.submitter)];
    onValues(Object.fromEntries(entries.map(([name, value]) => [name, value.trim()])));
  }
  return h("form", { ...attributes, onsubmit }, children);
}

/** Put a page's filters in its address, for Back, a reload or a colleague. */
export function remember(query, state = null) {
  history.replaceState(state, "", location.hash.split("?")[0] + queryOf(query));
}
