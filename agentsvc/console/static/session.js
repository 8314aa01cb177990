// Who is signed in, and what their role lets them do. The API has the last word.

const KEY = "agentsvc.token";
const REASON = "agentsvc.reason";

export const session = { token: sessionStorage.getItem(KEY), name: null, role: null };

export function begin(identity) {
  Object.assign(session, identity);
  sessionStorage.setItem(KEY, session.token);
}

/** Loading the page again leaves nothing of the session in it. */
export function end(reason = "") {
  sessionStorage.removeItem(KEY);
  sessionStorage.setItem(REASON, reason);
  location.reload();
}

export function takeReason() {
  const reason = sessionStorage.getItem(REASON);
  sessionStorage.removeItem(REASON);
  return reason;
}

export const mayAudit = () => session.role !== "agent";
export const mayBlock = () => session.role !== "viewer";
export const mayOperate = () => session.role === "operator" || session.role === "admin";
export const mayChange = (policy) => mayOperate() || (mayBlock() && policy.owner === session.name);
