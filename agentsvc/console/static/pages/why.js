// Why is this address blocked? The policies that name it, and the rule that decides on each device.

import { call, get, NoAnswer, path } from "../api.js";
import { policyTable } from "../claims.js";
import { h, region, show } from "../dom.js";
import { devices, health, isEmulated } from "../fleet.js";
import { form, input, remember } from "../forms.js";
import { mayBlock } from "../session.js";
import { emulatedMark } from "../status.js";
import { ago, now } from "../time.js";
import * as ui from "../widgets.js";

const MOST_CLAIMS = 50;
const AT_ONCE = 2;
const VERDICTS = { deny: ["Dropped", "bad"], reject: ["Rejected", "bad"], permit: ["Permitted", "good"] };

export function whyPage({ query, reload }) {
  const [claims, verdicts] = [region(), region()];
  let asked = { ...query, traces: new Map() };

  function ask(values) {
    asked = { ...values, traces: new Map() };
    remember(values);
    show(claims, ui.quiet("Looking…"));
    show(verdicts);
    reload();
  }

  async function load() {
    const question = asked;
    const { address, traces } = question;
    const isCurrent = () => question === asked && claims.isConnected;
    if (!address) return;
    const page = await get("policies", { address, limit: MOST_CLAIMS }).catch((error) => {
      if (error.status === 422) show(claims);
      throw error;
    });
    if (!isCurrent()) return;
    show(claims, claimed(address, page));

    const packets = packetsOf(question);
    const waiting = [...devices.keys()];
    const draw = () => isCurrent() && show(verdicts, decided(packets, traces, question.tracedAt));
    async function work() {
      while (waiting.length && isCurrent()) {
        const name = waiting.shift();
        traces.set(name, [await trace(name, packets[0]), await trace(name, packets[1])]);
        draw();
      }
    }
    const startedAt = now();
    draw();
    await Promise.all(Array.from({ length: AT_ONCE }, work));
    question.tracedAt = startedAt;
    draw();
  }

  const search = form(
    { class: "fields", role: "search" },
    ask,
    input("Address", "address", query.address, { required: true, "data-first": true }),
    input("Other end", "peer", query.peer, { placeholder: "optional" }),
    input("Protocol", "protocol", query.protocol, { placeholder: "tcp" }),
    input("Port or ICMP type", "port", query.port, { placeholder: "443", inputmode: "numeric" }),
    h("button", { class: "primary" }, "Explain"),
  );
  return { title: "Why is this address blocked?", parts: [search, claims, verdicts], load };
}

/** One packet from the address, and one to it. A prefix or a range is stood for by its first address. */
function packetsOf({ address, peer, protocol, port }) {
  const [host] = address.split(/[/-]/);
  const others = host.includes(":") ? ["2001:db8::1", "2001:db8::2"] : ["192.0.2.1", "192.0.2.2"];
  const other = peer || others.find((each) => each !== host);
  const name = protocol?.toLowerCase() || "tcp";
  const service = { protocol: name, port: port || ({ tcp: 443, udp: 443, icmp: 8, icmpv6: 128 }[name] ?? 0) };
  return [
    { source: host, destination: other, direction: "inbound", ...service },
    { source: other, destination: host, direction: "outbound", ...service },
  ];
}

async function trace(name, packet) {
  try {
    return await call("POST", path`devices/${name}/trace`, { body: packet });
  } catch (error) {
    if (error instanceof NoAnswer) throw error;
    return { error: error.message };
  }
}

function claimed(address, { policies, total }) {
  return [
    h("div", { class: "row spread" }, h("h2", {}, `Claims on ${address}`), mayBlock() && ui.link("block", "Block or unblock it", { address })),
    total
      ? policyTable("Claims", policies, address)
      : ui.notice("plain", "No active policy names it. A rule for any address may still apply: see below."),
    total > policies.length && ui.link("policies", `All ${ui.number(total)} policies that name it`, { address }),
  ];
}

function decided([packet], traces, tracedAt) {
  const cell = (way) => (device) => verdict(device, traces.get(device.name)?.[way]);
  const columns = { Device: identity, "From it, inbound": cell(0), "To it, outbound": cell(1) };
  const { source, destination, protocol, port } = packet;
  return [
    h("h2", {}, "The deciding rule on each device"),
    h(
      "p",
      { class: "quiet" },
      `For a new ${protocol}/${port} packet between ${source} and ${destination}, by the rules of agentsvc that each device has taken. `,
      tracedAt && ["Worked out ", ago(tracedAt), "."],
    ),
    ui.table("Verdicts", columns, [...devices.values()], (device) => device.name),
  ];
}

function identity(device) {
  const [word, tone] = health(device);
  return [
    h("strong", {}, device.name),
    emulatedMark(device.name),
    tone !== "good" && [" ", ui.badge(word, tone)],
    device.pending > 0 && ui.small(`${ui.counted(device.pending, "change")} pending`),
  ];
}

function verdict(device, found) {
  if (!found) return ui.quiet("tracing…");
  if (found.error) return h("small", { class: "bad" }, found.error);
  const rule = (step) => [
    step.owner ? ui.policyLink(step.policy, { rule: step.rule }) : step.policy,
    step.rule != null && `, rule ${step.rule}`,
  ];
  const step = found.decided_by;
  const [word, tone] = step ? VERDICTS[step.action] : ["No rule matches", "plain"];
  const doubt = !device.reachable || device.paused ? "last known" : isEmulated(device.name) && "emulated";
  return [
    doubt ? ui.badge(`${word} (${doubt})`, "plain") : ui.badge(word, tone),
    step && ui.small(rule(step)),
    found.limited_by.map((limit) => ui.small("Rate limited by ", rule(limit))),
  ];
}
