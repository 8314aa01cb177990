// The devices, those in trouble first, and the latest rows of the log.

import { call, get, path } from "../api.js";
import { meter } from "../charts.js";
import { openDialog } from "../dialog.js";
import { h, region, show } from "../dom.js";
import { devices, health, loadDevices, troubled } from "../fleet.js";
import { form, input } from "../forms.js";
import { mayAudit, mayOperate } from "../session.js";
import { emulatedMark } from "../status.js";
import { ago } from "../time.js";
import * as ui from "../widgets.js";

export function devicesPage({ reload }) {
  const [list, log] = [region(), region()];

  async function load() {
    const [all, bad] = [[...devices.values()], troubled()];
    const paused = all.filter((device) => device.paused).length;
    const columns = {
      Device: identity,
      Health: state,
      Entries: entries,
      Policies: (device) => ui.link("policies", ui.number(device.policies), { device: device.name }),
      Drift: ({ drift_repaired_at: at }) => (at ? ["repaired ", ago(at)] : ui.quiet("none seen")),
      CPU: cpu,
      Instance: all.some((device) => device.instance) && ((device) => device.instance ?? ui.quiet("none")),
      "": mayOperate() && ((device) => pauseButton(device, reload)),
    };
    const counts = [ui.counted(all.length, "device"), `${bad.length || "none"} in trouble`, paused && `${paused} paused`];
    show(
      list,
      ui.quiet(counts.filter(Boolean).join(" · ")),
      ui.table("Devices", columns, [...new Set([...bad, ...all])], (device) => device.name),
    );
    if (mayAudit()) show(log, activity((await get("audit", { limit: 8 })).entries));
  }

  return { title: "Devices", parts: [list, log], load, polls: true };
}

const identity = ({ name, platform, software, transport }) => [
  h("strong", {}, name),
  emulatedMark(name),
  ui.small(`${software || platform} · ${transport}`),
];

const state = (device) => [
  ui.badge(...health(device)),
  device.error && ui.small(device.error),
  device.pending > 0 && ui.small(`${ui.counted(device.pending, "change")} pending`),
  device.refused.length > 0 &&
    ui.small("Refused ", ui.policyLinks(device.refused.slice(0, 3)), device.refused.length > 3 && " and more"),
];

function entries({ entries: held, capacity }) {
  if (held == null) return ui.notMeasured("it has not been read");
  if (capacity == null) return [ui.number(held), ui.small("no known limit")];
  return [h("span", { class: "whole" }, `${ui.number(held)} of ${ui.number(capacity)}`), meter(held, capacity)];
}

function cpu({ cpu_percent: percent, reachable }) {
  if (!reachable) return ui.notMeasured("not connected");
  return percent == null ? ui.notMeasured("no reading yet") : `${ui.number(percent)} %`;
}

function pauseButton({ name, paused }, reload) {
  const [verb, action, meaning] = paused
    ? ["Resume", "resume", "It is made to match the store again, which undoes edits made by hand."]
    : ["Pause", "pause", "It keeps its rules, but gets no blocks, expiries or repairs until the pause ends."];

  function ask() {
    const problem = h("p", { class: "notice bad", role: "alert" });
    async function send(query) {
      try {
        await call("POST", path`devices/${name}/${action}`, { query });
        await loadDevices();
        dialog.close();
        reload();
      } catch (error) {
        problem.textContent = error.message;
      }
    }
    const buttons = [h("button", { class: "primary" }, verb), ui.button("Cancel", () => dialog.close())];
    const fields = [!paused && input("For", "duration", "1h", { required: true }), problem];
    const dialog = openDialog(
      `${verb} ${name}`,
      h("p", {}, meaning),
      form({ class: "stack" }, send, fields, h("footer", { class: "row" }, buttons)),
    );
  }

  return ui.button(verb, ask, { "aria-label": `${verb} ${name}`, "data-key": "pause" });
}

function activity(rows) {
  const columns = {
    When: (row) => ago(row.at),
    Event: ({ kind, detail }) => (kind === "deployment" ? ui.deploymentLink(detail.id, kind) : kind),
    By: (row) => row.actor,
    About: ({ policy, device, detail }) => [
      policy ? ui.policyLink(policy) : (device ?? detail.name ?? detail.request),
      ui.small(remark(detail)),
    ],
  };
  return rows.length > 0 && [h("h2", {}, "Latest events"), ui.table("Latest events", columns, rows, (row) => row.number)];
}

/** A row does not say which devices are emulated, so "enforced" is left to the deployment's own page. */
function remark({ reason, error, found, cause, status, reachable }) {
  const news = status === "enforced" ? "finished" : status?.replace("_", " ");
  return reason ?? error ?? found ?? cause ?? news ?? (reachable && "reachable");
}
