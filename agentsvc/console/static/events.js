// Following /events. EventSource cannot send a token, so this reads the stream itself.

import { send } from "./api.js";

const SILENCE_MS = 20_000; // the service sends something every 15 s
const RETRY_MS = [250, 1000, 2000, 3000];

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Until `stop` is aborted: call `onNews` when rows have come, and `onState` with whether the stream is open. */
export async function follow(stop, onNews, onState) {
  let lastId = null;
  for (let failures = 0; !stop.aborted; failures++) {
    const silence = new AbortController();
    let timer;
    const watch = () => {
      clearTimeout(timer);
      timer = setTimeout(() => silence.abort(), SILENCE_MS);
    };
    try {
      watch();
      const headers = lastId ? { "Last-Event-ID": lastId } : {};
      const response = await send("GET", "events", { headers, signal: AbortSignal.any([stop, silence.signal]) });
      onState(true);
      failures = 0;
      for await (const text of wholeEvents(response.body)) {
        watch();
        lastId = [...text.matchAll(/^id: (\d+)$/gm)].at(-1)?.[1] ?? lastId;
        if (/^event: /m.test(text)) onNews();
      }
    } catch {
      // However it ended, it is opened again.
    }
    clearTimeout(timer);
    if (!stop.aborted) onState(false);
    await sleep(RETRY_MS[failures] ?? RETRY_MS.at(-1));
  }
}

async function* wholeEvents(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let text = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    text += chunk.value;
    const end = text.lastIndexOf("\n\n");
    if (end >= 0) {
      yield text.slice(0, end);
      text = text.slice(end + 2);
    }
  }
}
