// However many events come, a page reloads one request at a time, and rests in between.

const LEAST_REST_MS = 500;
const REST_TIMES = 4; // so a costly page takes at most a fifth of the service's time

/** `soon()` has `work` run once more, after its rest. `now()` skips the rest. */
export function paced(work) {
  let isWanted = false;
  let isUrgent = false;
  let isRunning = false;
  let resting = null;

  async function run() {
    clearTimeout(resting);
    [isWanted, isUrgent, isRunning, resting] = [false, false, true, null];
    const start = performance.now();
    try {
      await work();
    } finally {
      isRunning = false;
      const rest = Math.max(LEAST_REST_MS, REST_TIMES * (performance.now() - start));
      resting = setTimeout(() => (isWanted ? run() : (resting = null)), isUrgent ? 0 : rest);
    }
  }

  return {
    soon() {
      isWanted = true;
      if (!isRunning && !resting) run();
    },
    now() {
      isWanted = isUrgent = true;
      if (!isRunning) run();
    },
  };
}
