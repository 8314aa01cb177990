// Signing in, and starting the console.

import { get } from "./api.js";
import { keepLive, refreshDevices } from "./live.js";
import { focusPage, refreshPage, route } from "./router.js";
import { begin, end, mayBlock, session, takeReason } from "./session.js";

const byId = (id) => document.getElementById(id);

function ask(reason) {
  byId("refusal").textContent = reason;
  byId("sign-in").hidden = false;
  byId("token").focus();
  byId("token").select();
}

async function signIn(token) {
  session.token = token;
  let identity;
  try {
    identity = await get("whoami");
  } catch (error) {
    return ask(error.message);
  }
  if (session.role) return; // the form was sent twice
  begin(identity);
  await refreshDevices();
  byId("sign-in").remove();
  byId("console").hidden = false;
  byId("who").textContent = session.name === session.role ? session.name : `${session.name} · ${session.role}`;
  byId("to-block").hidden = !mayBlock();
  addEventListener("hashchange", route);
  route();
  keepLive(refreshPage);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  signIn(byId("token").value.trim());
};
byId("sign-out").onclick = () => end();
byId("skip").onclick = focusPage;

if (session.token) signIn(session.token);
else ask(takeReason());
