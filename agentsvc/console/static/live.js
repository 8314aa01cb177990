// Keeping the page up to date, and saying so when it is not.

import { follow } from "./events.js";
import { loadDevices, troubled } from "./fleet.js";
import { paced } from "./pace.js";
import { exactly, now } from "./time.js";

const POLL_MS = 3000; // CPU, probes and pending counts change without an event
const [button, banner, count] = ["live", "lost", "troubled"].map((id) => document.getElementById(id));

let isHeld = false;
let isStreaming = true;
let failure = null; // of the last look at the devices
let lostAt = null;

function showState() {
  lostAt = isStreaming && !failure ? null : (lostAt ?? now());
  const [label, tone] = lostAt ? ["Offline", "bad"] : isHeld ? ["Held", "warn"] : ["Live", "good"];
  const cause = failure?.status ? ` (${failure.message})` : "";
  const text = lostAt ? `Connection lost at ${exactly(lostAt)}${cause}. This page may be out of date. Trying again…` : "";
  button.textContent = label;
  button.className = tone;
  if (banner.textContent !== text) banner.textContent = text;
}

export async function refreshDevices() {
  try {
    await loadDevices();
    failure = null;
    count.textContent = troubled().length || "";
    count.title = "Devices in trouble";
  } catch (error) {
    failure = error;
  }
  showState();
}

/** Call `refresh(isNews)` whenever the page may have changed. */
export function keepLive(refresh) {
  let stream;
  let isNews = false;
  const look = paced(async () => {
    await refreshDevices();
    if (isHeld || failure) return;
    refresh(isNews);
    isNews = false;
  });

  function onNews() {
    isNews = true;
    look.soon();
  }

  function onState(isOpen) {
    isStreaming = isOpen;
    showState();
    if (isOpen) onNews();
  }

  // A browser has six connections to a host, so a tab that is out of sight gives its own up.
  function followIfSeen() {
    stream?.abort();
    stream = new AbortController();
    if (!document.hidden) follow(stream.signal, onNews, onState);
  }

  button.onclick = () => {
    isHeld = !isHeld;
    showState();
    onNews();
  };
  document.addEventListener("visibilitychange", followIfSeen);
  setInterval(() => document.hidden || look.soon(), POLL_MS);
  followIfSeen();
}
