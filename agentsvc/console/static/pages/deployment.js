// One deployment, with what it cost on each device.

import { call, get, path } from "../api.js";
import { barChart } from "../charts.js";
import { h, region, show } from "../dom.js";
import { isEmulated } from "../fleet.js";
import { entries, forecast, took } from "../outcome.js";
import { mayOperate } from "../session.js";
import { deploymentStatus, resultStatus, standing } from "../status.js";
import { duration, exactly, left } from "../time.js";
import * as ui from "../widgets.js";

const PHASES = ["accept", "queued", "compile", "connect", "push", "verify"];
const OPEN_AT_FIRST = 4;

export function deploymentPage({ name: id, reload }) {
  const [head, results] = [region(), region()];
  const problem = h("p", { class: "notice bad", role: "alert" });
  const target = path`deployments/${id}`;

  async function confirm() {
    problem.textContent = await call("POST", `${target}/confirm`).then(() => "", (error) => error.message);
    reload();
  }

  async function load() {
    const deployment = await get(target);
    const itsVersion = { cursor: deployment.version + 1, limit: 1 };
    const { versions } = await get(path`policies/${deployment.policy}/versions`, itsVersion);
    const isDone = (result) => result.status === "enforced";
    show(head, overview(deployment, versions[0], confirm));
    show(results, deployment.devices.toSorted((a, b) => isDone(a) - isDone(b)).map(onDevice));
  }

  return { title: "Deployment", parts: [head, problem, results], load, polls: true };
}

function overview(deployment, stored, confirm) {
  const { id, policy, version, status, reason, created_at: createdAt, confirm_by: confirmBy } = deployment;
  const awaitsConfirming = confirmBy && ["enforced", "pending", "partial"].includes(status);
  return h(
    "div",
    { class: "card" },
    ui.facts({
      Status: deploymentStatus(deployment),
      Policy: ui.policyLink(policy),
      Change: stored?.withdrawn ? "withdrawal" : `version ${version}`,
      Owner: stored?.owner,
      Stored: exactly(createdAt),
      Id: h("code", {}, id),
    }),
    ui.quiet(standing(deployment)[2]),
    reason && ui.notice("bad", reason),
    awaitsConfirming && [
      ui.notice("warn", "It is rolled back unless it is confirmed. Time left: ", left(confirmBy)),
      mayOperate() && h("div", {}, ui.button("Confirm", confirm, { class: "primary" })),
    ],
  );
}

function onDevice(result, index) {
  const { device, bytes, shared_with: sharedWith } = result;
  /** The reason for a figure, or else for the group that it is in. */
  const why = (figure) =>
    result.not_measured[figure] ??
    result.not_measured[figure.split(".")[0]] ??
    `the change is ${result.status.replace("_", " ")} on this device`;
  const body = [
    result.error && ui.notice("bad", result.error),
    result.notes.map((note) => ui.notice("warn", note)),
    isEmulated(device) && ui.quiet("This router is emulated, so its figures say nothing about a real one."),
    ui.facts({
      Took: took(result),
      Forecast: forecast(result),
      Entries: entries(result),
      Bytes: bytes ? `${ui.number(bytes.sent)} sent, ${ui.number(bytes.received)} received` : ui.notMeasured(why("bytes")),
      "Figures shared with": sharedWith > 0 && ui.counted(sharedWith, "other change"),
    }),
    h(
      "div",
      { class: "charts" },
      phases(result.timing_ms, why),
      cpu(result.cpu_percent, why),
      h(
        "div",
        { class: "stack" },
        probes("Latency", "ms", "latency_ms", result.probes, why),
        probes("Throughput", "Mbit/s", "throughput_mbps", result.probes, why),
      ),
    ),
  ];
  return h(
    "details",
    { class: "card", "data-key": device, open: index < OPEN_AT_FIRST },
    h("summary", {}, h("strong", {}, device), " ", resultStatus(result)),
    h("div", { class: "stack" }, body),
  );
}

function phases(timing, why) {
  let end = 0;
  const rows = PHASES.map((phase) => {
    const [start, value] = [end, timing?.[phase]];
    end += value ?? 0;
    return { label: phase, start, value, why: why("timing_ms") };
  });
  return barChart("Phases", "ms", rows);
}

function cpu(load, why) {
  const rows = [
    { label: "before", value: load?.before, why: why("cpu_percent.before"), tone: "plain" },
    { label: "mean", value: load?.mean, why: why("cpu_percent.mean") },
    { label: "peak", value: load?.peak, why: why("cpu_percent.mean") },
  ];
  return barChart("CPU", "%", rows, { scale: 100 });
}

function probes(title, unit, figure, pair, why) {
  const rows = ["before", "after"].map((when) => ({
    label: when,
    value: pair?.[when]?.[figure],
    why: pair?.[when]?.not_measured[figure] ?? why(`probes.${when}`),
    tone: when === "before" ? "plain" : "",
  }));
  const age = rows[0].value != null && pair.before.age_seconds;
  return barChart(title, unit, rows, { note: age > 0 && `before: taken ${duration(Math.ceil(age))} earlier` });
}
