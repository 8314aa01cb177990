// Bar charts in SVG. Lengths are in percent, so they fit any width and their text keeps its size.

import { h, svg } from "./dom.js";
import { notMeasured, number, small } from "./widgets.js";

const ROW = 31;
const percent = (value, scale) => `${Math.min(100, (100 * value) / (scale || 1))}%`;

function bar(y, { value, start = 0, tone = "" }, scale) {
  const shape = { y, height: 6, rx: 2 };
  return [
    svg("rect", { class: "track", width: "100%", ...shape }),
    value > 0 &&
      svg("rect", {
        class: `bar ${tone}`,
        x: percent(start, scale),
        width: percent(Math.max(value, scale / 200), scale),
        ...shape,
      }),
  ];
}

export function meter(value, capacity) {
  const tone = value >= capacity ? "bad" : value >= 0.8 * capacity ? "warn" : "";
  return svg("svg", { class: "meter", width: "100%", height: 6, "aria-hidden": "true" }, bar(0, { value, tone }, capacity));
}

/** Each row has a `label`, and a `value` or the reason `why` it has none. `start` makes a waterfall. */
export function barChart(title, unit, rows, { scale, note } = {}) {
  scale ??= Math.max(...rows.map((row) => (row.start ?? 0) + (row.value ?? 0)));
  const words = (row) => (row.value == null ? "not measured" : `${number(row.value)} ${unit}`);
  const drawn = rows.map((row, index) => {
    const y = index * ROW + 18;
    return [
      svg("text", { class: "label", y }, row.label),
      svg("text", { class: row.value == null && "missing", x: "100%", y, "text-anchor": "end" }, words(row)),
      row.value != null && bar(y + 5, row, scale),
    ];
  });
  const said = `${title}: ${rows.map((row) => `${row.label} ${words(row)}`).join(", ")}`;
  const missing = Map.groupBy(rows.filter((row) => row.value == null && row.why), (row) => row.why);
  const caption = h("figcaption", {}, title);
  if (missing.size === 1 && rows.every((row) => row.value == null)) return h("figure", {}, caption, notMeasured(rows[0].why));
  return h(
    "figure",
    {},
    caption,
    svg("svg", { width: "100%", height: rows.length * ROW, role: "img", "aria-label": said }, drawn),
    [...missing].map(([why, alike]) => small(`${alike.map((row) => row.label).join(", ")}: ${why}`)),
    note && small(note),
  );
}
