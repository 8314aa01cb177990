// What a change would do, or has done.

import { h } from "./dom.js";
import { emulatedMark, resultStatus, standing } from "./status.js";
import { left } from "./time.js";
import * as ui from "./widgets.js";

const MOST_REPLIES = 20;
const MOST_LINES = 200;
const TONES = ["bad", "warn", "plain", "good"];

/** A one-line summary, then the details. `body` is one reply, or those of /blocks. */
export function outcome(body, isPreview) {
  const replies = body.replies ?? [body];
  const ranked = replies.toSorted((a, b) => rank(a) - rank(b));
  return [
    summary(ranked[0]),
    body.not_claimed?.length > 0 &&
      ui.notice("warn", `You have no claim under this tag on ${ui.some(body.not_claimed, 10)}.`),
    body.remaining && remaining(body.remaining, isPreview),
    ranked.slice(0, MOST_REPLIES).map((reply) => described(reply, isPreview)),
    replies.length > MOST_REPLIES && ui.quiet(`And ${ui.number(replies.length - MOST_REPLIES)} more.`),
  ];
}

/** The replies that need a look come first. */
function rank({ deployment, shadowed_by: shadowedBy, notes }) {
  const remarks = [deployment.devices.some((result) => result.error), shadowedBy.length, notes.length, true];
  return TONES.indexOf(standing(deployment)[1]) * remarks.length + remarks.findIndex(Boolean);
}

function summary(worst) {
  if (!worst) return ui.notice("plain", "There is nothing to change.");
  const [word, tone, meaning] = standing(worst.deployment);
  return ui.notice(tone, h("strong", {}, `${word}. `), meaning);
}

function remaining(claims, isPreview) {
  if (!claims.length) return h("p", { class: "quiet" }, "No other block names the address.");
  const columns = {
    Policy: (claim) => ui.policyLink(claim.name),
    Owner: (claim) => claim.owner,
    "Time left": (claim) => left(claim.expires_at),
  };
  return [
    ui.notice("warn", isPreview ? "Other blocks on it would remain." : "Other blocks on it remain."),
    ui.table("Claims that remain", columns, claims, (claim) => claim.name),
  ];
}

function described({ policy, deployment, notes, shadowed_by: shadowedBy, expires_at: expiresAt }, isPreview) {
  const columns = {
    Device: (result) => [result.device, (isPreview || result.status !== "enforced") && emulatedMark(result.device)],
    Status: (result) => [resultStatus(result), result.error && h("small", { class: "bad" }, result.error)],
    Entries: entries,
    ...(isPreview ? { Forecast: forecast, "Changes for": verdicts } : { Took: took }),
  };
  const troubled = deployment.devices.filter((result) => result.error).map((result) => result.device);
  return h(
    "section",
    { class: "stack", "data-key": policy },
    h(
      "div",
      { class: "row spread" },
      h("h3", { class: "text" }, isPreview ? policy : ui.deploymentLink(deployment.id, policy)),
      expiresAt && ui.quiet("Expires in ", left(expiresAt)),
    ),
    shadowedBy.length > 0 &&
      ui.notice("warn", "Shadowed by ", ui.policyLinks(shadowedBy), ": what is permitted there still passes."),
    deployment.reason && ui.notice("bad", deployment.reason),
    troubled.length > 0 && ui.notice("bad", `There is an error on ${ui.some(troubled)}: see below.`),
    notes.map((note) => ui.notice("warn", note)),
    ui.table(`Devices of ${policy}`, columns, deployment.devices, (result) => result.device),
    isPreview && commands(deployment.devices),
  );
}

export function entries({ added, removed, entries: held, capacity }) {
  if (held == null) return ui.quiet("not known");
  const room = capacity == null ? "" : ` of ${ui.number(capacity)}`;
  return [`+${ui.number(added)} −${ui.number(removed)}`, h("small", { class: "whole" }, `${ui.number(held)}${room} in all`)];
}

export function forecast({ predicted_ms: ms, expected, not_measured: why }) {
  const effect = (pair, unit) =>
    pair && h("small", { class: "whole" }, `${ui.number(pair.before)} → ${ui.number(pair.after)} ${unit}`);
  return [
    ms
      ? [`about ${ui.number(ms.median)} ms`, ui.small(`${ui.number(ms.low)} to ${ui.number(ms.high)} ms`)]
      : [ui.quiet("none"), ui.small(why.predicted_ms)],
    effect(expected?.latency_ms, "ms latency"),
    effect(expected?.throughput_mbps, "Mbit/s"),
  ];
}

export const took = ({ timing_ms: ms, not_measured: why, status }) =>
  ms ? `${ui.number(ms.total)} ms` : ui.notMeasured(why.timing_ms ?? `the change is ${status.replace("_", " ")}`);

function verdicts({ verdicts: found, not_measured: why }) {
  if (!found) return [ui.quiet("not known"), ui.small(why.verdicts)];
  if (found.equivalent) return ui.quiet("no packet");
  const lines = found.changes.map(({ before, after, packets }) => {
    const narrowed = Object.entries(packets).filter(([, value]) => value !== "any");
    return `${narrowed.map((pair) => pair.join(" ")).join(", ") || "any packet"}: ${before} → ${after}`;
  });
  const distinct = [...new Set(lines)];
  return [distinct.slice(0, 3).map((line) => h("div", {}, line)), (distinct.length > 3 || !found.complete) && ui.small("and more")];
}

function commands(results) {
  const listed = results.filter((result) => result.commands?.length).map(({ device, commands: sent }) => {
    const lines = sent.join("\n").split("\n");
    const rest = lines.length > MOST_LINES ? `\n… and ${ui.counted(lines.length - MOST_LINES, "more line")}` : "";
    return [h("h3", {}, device), h("pre", {}, lines.slice(0, MOST_LINES).join("\n") + rest)];
  });
  return listed.length > 0 && h("details", {}, h("summary", {}, "Commands"), h("div", { class: "stack" }, listed));
}
