// One policy: where it stands, its rules and its versions.

import { get, path, unlessMissing } from "../api.js";
import { blockedAddress, change, withdraw } from "../change.js";
import { h, region, show } from "../dom.js";
import { pager } from "../listing.js";
import { mayBlock, mayChange } from "../session.js";
import { deploymentStatus } from "../status.js";
import { ago, exactly, left } from "../time.js";
import * as ui from "../widgets.js";

const RULES = 50;
const VERSIONS = 20;

export function policyPage({ name, query, reload }) {
  const [head, rules, history] = [region(), region(), region()];
  const target = path`policies/${name}`;
  const marked = /^\d+$/.test(query.rule) ? Number(query.rule) : null;
  let firstRule = marked - (marked % RULES);
  let cursors = [];
  let policy = null;

  async function load() {
    const versionsFrom = (cursor) => get(`${target}/versions`, { limit: VERSIONS, cursor });
    const latest = await versionsFrom();
    const [newest] = latest.versions;
    // A document can be megabytes long, so it is fetched once for each version.
    if (policy?.deployment !== newest.deployment) policy = newest.withdrawn ? null : await get(target).catch(unlessMissing);
    const deployment = await get(path`deployments/${newest.deployment}`).catch(unlessMissing);
    show(head, overview(policy, deployment));
    showRules();
    showVersions(cursors.length ? await versionsFrom(cursors.at(-1)) : latest, newest);
  }

  function showRules() {
    if (!policy) return show(rules);
    const { rules: all, networks = {}, services = {} } = policy.document;
    if (firstRule >= all.length) firstRule = 0;
    const page = all.slice(firstRule, firstRule + RULES).map((rule, index) => [firstRule + index, rule]);
    const turn = (to) => () => {
      firstRule = to;
      showRules();
    };
    const columns = {
      Rule: ([index]) => index,
      Action: ([, rule]) => h("strong", {}, rule.action),
      Match: ([, { action, comment, ...match }]) => settings(match),
      Comment: ([, rule]) => rule.comment && h("span", { class: "text" }, rule.comment),
    };
    const turns = {
      Previous: firstRule > 0 && turn(firstRule - RULES),
      Next: firstRule + RULES < all.length && turn(firstRule + RULES),
    };
    const named = [settings(networks), settings(services)].flat();
    show(
      rules,
      h("h2", {}, "Rules"),
      all.length > RULES && pager("Pages of rules", ui.counted(all.length, "rule"), turns),
      ui.table("Rules", columns, page, ([index]) => index, ([index]) => index === marked),
      named.length > 0 && [h("h2", {}, "Named lists"), h("div", { class: "card" }, h("div", {}, named))],
    );
  }

  function showVersions({ versions, next }, newest) {
    const turn = (to) => () => {
      cursors = to;
      reload();
    };
    const restore = ({ version }) =>
      change({
        title: `Return ${name} to version ${version}`,
        verb: "Roll back",
        method: "POST",
        target: `${target}/rollback`,
        query: { version },
        headers: newest.withdrawn ? { "If-None-Match": "*" } : { "If-Match": `"${newest.version}"` },
      });
    const mayRestore = (each) => each.version !== newest.version && !each.withdrawn && mayChange(each);
    const columns = {
      Version: (each) => [ui.deploymentLink(each.deployment, `Version ${each.version}`), each.withdrawn && ui.small("withdrawn or expired")],
      Owner: (each) => each.owner,
      Stored: (each) => ago(each.created_at),
      Expiry: (each) => (each.expires_at ? exactly(each.expires_at) : ui.quiet("none")),
      "": mayBlock() && ((each) => mayRestore(each) && ui.button("Return to this", () => restore(each))),
    };
    const turns = { Previous: cursors.length && turn(cursors.slice(0, -1)), Next: next && turn([...cursors, next]) };
    show(
      history,
      h("h2", {}, "Versions"),
      (next || cursors.length > 0) && pager("Pages of versions", "Newest first", turns),
      ui.table("Versions", columns, versions, (each) => each.version),
    );
  }

  return { title: name, parts: [head, rules, history], load };
}

function settings(fields) {
  const line = ([name, value]) => h("div", { class: "text" }, ui.quiet(`${name} `), ui.some([value].flat(), 20));
  return Object.entries(fields).map(line);
}

function overview(policy, deployment) {
  const status = deployment && deploymentStatus(deployment);
  if (!policy) return [ui.notice("plain", "This policy is no longer active."), ui.facts({ "Its removal": status })];
  const address = blockedAddress(policy.name);
  return h(
    "div",
    { class: "card" },
    policy.document.description && h("p", { class: "text" }, policy.document.description),
    ui.facts({
      Status: status,
      Owner: policy.owner,
      "Time left": left(policy.expires_at),
      Version: policy.version,
      Priority: policy.priority,
      Direction: policy.direction,
      Targets: ui.some(policy.devices, 12) || "no device",
    }),
    h(
      "div",
      { class: "row" },
      mayChange(policy) && ui.button("Withdraw", () => withdraw(policy)),
      ui.deploymentLink(policy.deployment, "Its deployment"),
      address && ui.link("why", `Every claim on ${address}`, { address }),
    ),
  );
}
