// Times, by the service's clock: the browser's may be wrong.

import { h } from "./dom.js";

const UNITS = [["d", 86400], ["h", 3600], ["min", 60], ["s", 1]];
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
let aheadMs = 0;

export function setClock(date) {
  const ahead = Date.parse(date) - Date.now();
  if (!Number.isNaN(ahead)) aheadMs = Math.abs(ahead) > 3000 ? ahead : 0; // the header is a second or two coarse
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  const first = UNITS.findIndex(([, size]) => whole >= size);
  const [[unit, size], [lesser, part] = []] = UNITS.slice(first);
  const count = Math.floor(whole / size);
  const rest = count < 10 && lesser && Math.floor((whole % size) / part);
  return `${count} ${unit}${rest ? ` ${rest} ${lesser}` : ""}`;
}

function words(kind, when) {
  const seconds = (Date.parse(when) - Date.now() - aheadMs) / 1000;
  if (kind === "left") return seconds > 0 ? duration(seconds) : "time is up";
  return seconds > -5 ? "just now" : `${duration(-seconds)} ago`;
}

const ticking = (kind, when) =>
  h("time", { class: "whole", datetime: when, title: exactly(when), "data-kind": kind }, words(kind, when));

export const exactly = (when) => DATE.format(new Date(when));
export const ago = (when) => ticking("ago", when);
export const left = (when) => (when ? ticking("left", when) : h("span", { class: "quiet whole" }, "no expiry"));
export const now = () => new Date(Date.now() + aheadMs).toISOString();

setInterval(() => {
  for (const element of document.querySelectorAll("time[data-kind]")) {
    const text = words(element.dataset.kind, element.dateTime);
    if (element.firstChild.data !== text) element.firstChild.data = text;
  }
}, 1000);
