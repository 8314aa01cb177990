// Calls to the service's API.

import { end, session } from "./session.js";
import { setClock } from "./time.js";

const PATIENCE_MS = 60_000;

/** The service refused, and the message is in its words. */
export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** No answer came from the service, so a change may or may not have been made. */
export class NoAnswer extends Error {}

/** A tag for paths: each value is one segment, whatever it holds. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** A query string, without the empty values. A list repeats its name. */
export function queryOf(values) {
  const pairs = Object.entries(values).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")));
  return text && `?${text}`;
}

async function heard(promise) {
  try {
    return await promise;
  } catch {
    throw new NoAnswer("The service did not answer.");
  }
}

export async function send(method, target, { query = {}, body, headers = {}, signal } = {}) {
  const request = {
    method,
    headers: { Authorization: `Bearer ${session.token}`, "Content-Type": "application/json", ...headers },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal: signal ?? AbortSignal.timeout(PATIENCE_MS),
  };
  const response = await heard(fetch(target + queryOf(query), request));
  const type = response.headers.get("Content-Type") ?? "";
  setClock(response.headers.get("Date"));
  if (type.startsWith("application/problem+json")) {
    const { detail } = await heard(response.json());
    if (response.status === 401 && session.role) end(detail);
    throw new Refusal(response.status, detail);
  }
  // A change that failed has a reply in JSON, whatever its status. Other errors come from a proxy.
  if (!response.ok && !type.startsWith("application/json")) {
    throw new NoAnswer(`The service did not answer (HTTP ${response.status}).`);
  }
  return response;
}

export const call = async (...request) => heard((await send(...request)).json());

export const get = (target, query) => call("GET", target, { query });

/** For `catch`: null where there is no such thing. */
export function unlessMissing(error) {
  if (error.status === 404) return null;
  throw error;
}
