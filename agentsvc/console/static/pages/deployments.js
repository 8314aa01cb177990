// The deployments, newest first.

import { input, select } from "../forms.js";
import { listing } from "../listing.js";
import { deploymentStatus, STATUSES } from "../status.js";
import { ago } from "../time.js";
import * as ui from "../widgets.js";

const columns = (withdrawals) => ({
  Policy: (each) => ui.deploymentLink(each.id, each.policy),
  Change: (each) => (withdrawals.includes(each.id) ? "withdrawal" : `version ${each.version}`),
  Status: (each) => [deploymentStatus(each), each.reason && ui.small(each.reason)],
  Devices: (each) => ui.some(each.devices.map((result) => result.device)),
  "Slowest device": slowest,
  Stored: (each) => ago(each.created_at),
});

export function deploymentsPage({ query, reload }) {
  const statuses = Object.entries(STATUSES).filter(([status]) => status !== "planned");
  const fields = [
    input("Policy", "policy", query.policy, { placeholder: "its whole name" }),
    select("Status", "status", query.status, [["", "Any"], ...statuses.map(([status, [word]]) => [status, word])]),
  ];
  const render = ({ deployments, withdrawals }) =>
    deployments.length
      ? ui.table("Deployments", columns(withdrawals), deployments, (each) => each.id)
      : ui.notice("plain", "No deployment is listed here.");
  return { title: "Deployments", ...listing({ target: "deployments", limit: 25, fields, query, reload, render }) };
}

function slowest({ devices }) {
  const untimed = devices.filter((result) => !result.timing_ms).map((result) => result.device);
  if (untimed.length || !devices.length) return ui.notMeasured(untimed.length > 0 && `no push has ended on ${ui.some(untimed, 2)}`);
  return `${ui.number(Math.max(...devices.map((result) => result.timing_ms.total)))} ms`;
}
