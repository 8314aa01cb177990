// A long list: its filters, and one page of it at a time.

import { get } from "./api.js";
import { h, region, show } from "./dom.js";
import { form, remember } from "./forms.js";
import { button, number, quiet } from "./widgets.js";

/** Buttons to turn pages. They stay focusable at either end, so that the keyboard keeps its place. */
export function pager(label, words, turns) {
  const buttons = Object.entries(turns).map(([name, turn]) =>
    button(name, turn || null, { "aria-disabled": String(!turn) }),
  );
  return h(
    "div",
    { class: "row spread", role: "group", "aria-label": label, "data-key": label },
    quiet(words),
    h("div", { class: "row" }, buttons),
  );
}

/** The parts and the `load` of a page. `render` and `sum` take a reply from `target`. */
export function listing({ target, limit, fields, query, reload, render, sum = () => "" }) {
  const list = region();
  const names = fields.map((field) => field.control.name);
  let place = { filters: Object.fromEntries(names.map((name) => [name, query[name]])), cursors: history.state ?? [] };

  function go(filters, cursors) {
    place = { filters, cursors };
    remember(filters, cursors);
    reload();
  }

  async function load() {
    const asked = place;
    const { filters, cursors } = asked;
    const page = await get(target, { ...filters, limit, cursor: cursors.at(-1) }).catch((error) => {
      if (error.status === 422) show(list); // the rows of an earlier filter would pass for this one's
      throw error;
    });
    if (asked !== place) return;
    const turns = {
      First: cursors.length && (() => go(filters, [])),
      Previous: cursors.length && (() => go(filters, cursors.slice(0, -1))),
      Next: page.next && (() => go(filters, [...cursors, page.next])),
    };
    show(list, pager("Pages of the list", `${sum(page)}Page ${number(cursors.length + 1)}`, turns), render(page));
  }

  const filter = form({ class: "fields", role: "search" }, (values) => go(values, []), fields, h("button", {}, "Filter"));
  return { parts: [filter, list], load };
}
