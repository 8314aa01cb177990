// Small parts that several pages use.

import { path, queryOf } from "./api.js";
import { h } from "./dom.js";

export const number = (value) =>
  value.toLocaleString("en", value < 1 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: value < 100 ? 1 : 0 });
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const some = (items, most = 4) =>
  items.slice(0, most).join(", ") + (items.length > most ? ` and ${number(items.length - most)} more` : "");

export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);
export const notice = (tone, ...content) => h("p", { class: `notice ${tone}` }, content);
export const quiet = (...content) => h("span", { class: "quiet" }, content);
export const small = (...content) => h("small", {}, content);
export const notMeasured = (why) => [quiet("not measured"), why && small(why)];
export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", "data-key": label, onclick, ...attributes }, label);

export const link = (target, text, query = {}) =>
  h("a", { class: "name", href: `#/${target}${queryOf(query)}` }, text);
/** A policy's name, which may wrap before the address in it. */
const wrapping = (name) => name.split(/(?<=:(?:from|to):)/).map((part, index) => [index > 0 && h("wbr"), part]);
export const policyLink = (name, query) => link(path`policies/${name}`, wrapping(name), query);
export const policyLinks = (names) => names.map((name, index) => [index > 0 && ", ", policyLink(name)]);
export const deploymentLink = (id, text) => link(path`deployments/${id}`, wrapping(text));

/** `columns` maps each heading to a function of an item. A null column is left out. */
export function table(label, columns, items, keyOf, isCurrent = () => false) {
  const shown = Object.entries(columns).filter(([, cell]) => cell);
  const row = (item) =>
    h(
      "tr",
      { "data-key": keyOf(item), "aria-current": isCurrent(item) && "true" },
      shown.map(([heading, cell]) => h("td", { "data-label": heading }, h("div", {}, cell(item)))),
    );
  const headings = shown.map(([heading]) => h("th", { scope: "col", "aria-label": heading ? null : "Actions" }, heading));
  return h(
    "table",
    { "aria-label": label, "data-key": label },
    h("thead", {}, h("tr", {}, headings)),
    h("tbody", {}, items.map(row)),
  );
}

/** Names with their values. One with no value is left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl",
    { class: "facts" },
    known.map(([name, value]) => h("div", { "data-key": name }, h("dt", {}, name), h("dd", {}, value))),
  );
}
