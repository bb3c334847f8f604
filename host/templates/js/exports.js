// Joins the rule to the component's exports. The bindings take `policy` or `filter`, as the world says.

import { random } from "./pointsman.js";
import Rule from "./policy.js";

/** @import { Outcome, Request, Workers } from "./pointsman.js" */

/** @type {any} */
let instance;

export const policy = {
  configure,
  select: exportMethod("select", ["route", "hold", "reject", "skip"], "route(), hold(), reject() or skip()"),
};

export const filter = {
  configure,
  apply: exportMethod("apply", ["keep-all", "keep", "hold", "reject"], "keepAll(), keep(), hold() or reject()"),
};

export const observer = {
  /** @param {Outcome} outcome */
  async finished(outcome) {
    try {
      await instance.finished?.(outcome);
    } catch (error) {
      trap(error);
    }
  },
};

/** @param {string} settings */
function configure(settings) {
  try {
    instance = new Rule(JSON.parse(settings));
  } catch (error) {
    // Only a string is taken as a refusal.
    throw error instanceof Error ? error.message : String(error);
  }
}

/**
 * The export that calls that method of the rule, and checks its answer.
 * @param {string} method
 * @param {string[]} tags
 * @param {string} expected
 * @returns {(request: Request, workers: Workers) => unknown}
 */
function exportMethod(method, tags, expected) {
  /** @param {any} answer */
  function checked(answer) {
    if (tags.includes(answer?.tag)) return answer;
    throw new TypeError(`${method} must return ${expected}, not ${shown(answer)}`);
  }

  return (request, workers) => {
    try {
      const answer = instance[method](request, workers);
      return answer instanceof Promise ? answer.then(checked).catch(fail) : checked(answer);
    } catch (error) {
      fail(error);
    }
  };
}

/**
 * Evaluates an expression among the globals of the generated bindings, which can be reached only through their functions.
 * @param {string} expression
 */
const inBindings = (expression) => random.constructor(`return ${expression}`)();

const BindingsError = inBindings("Error");
const MAX_FRAMES = 16;
const MAX_CAUSES = 4;

/**
 * A thrown string is the call's error, which keeps the rule's state.
 * @param {unknown} error
 */
function fail(error) {
  if (typeof error === "string") throw error;
  trap(error);
}

/**
 * Ends the instance. The bindings let only their own errors through, and the engine then prints what `toSource` gives.
 * @param {unknown} error
 */
function trap(error) {
  const text = traceback(error, MAX_CAUSES);
  throw { __proto__: BindingsError.prototype, toSource: () => text };
}

/**
 * @param {any} error
 * @param {number} causes
 * @returns {string}
 */
function traceback(error, causes) {
  if (typeof error?.stack !== "string") return `Uncaught ${shown(error)}`;
  // bundle.config.mjs fills this in.
  const origins = "ORIGINS OF LINES".split("\n");
  const frames = [...error.stack.matchAll(/^(.*)@exports\.js:(\d+):\d+$/gm)]
    .filter(([, , line]) => origins[line - 1])
    .map(([, name, line]) => `  at ${name || "<anonymous>"} (${origins[line - 1]})`);
  if (frames.length > MAX_FRAMES) frames.splice(MAX_FRAMES, Infinity, "  ...");
  if (error.cause !== undefined && causes > 0) frames.push(`Caused by ${traceback(error.cause, causes - 1)}`);
  return [String(error), ...frames].join("\n");
}

/** @param {unknown} value */
function shown(value) {
  try {
    return (JSON.stringify(value) ?? String(value)).slice(0, 200);
  } catch {
    return `a value of type ${typeof value}`;
  }
}

/**
 * Makes collections frequent and short. By default, the engine lets tens of MiB of garbage gather, and one call then
 * pays for it all. It has no setting for that, so this finds SpiderMonkey's `GCSchedulingTunables` by their defaults
 * and edits them. It runs once, during the build.
 */
function tuneCollector() {
  // The bindings register each handle for finalization, though they give it back when the call ends.
  Object.assign(inBindings("FinalizationRegistry.prototype"), { register() {}, unregister() {} });

  const MIB = 2 ** 20;
  const memory = inBindings("$memory.buffer");
  const words = new Uint32Array(memory);
  const floats = new Float64Array(memory, 0, memory.byteLength >>> 3);
  for (let at = words.indexOf(27 * MIB); at >= 0; at = words.indexOf(27 * MIB, at + 1)) {
    // The positions of the settings: `growth` in `floats`, and the others in `words`.
    const maxNursery = at - 1;
    const heapBase = at;
    const growth = (at + 11) / 2;
    const mallocBase = at + 15;
    if (words[maxNursery] !== 64 * MIB || floats[growth] !== 3 || words[mallocBase] !== 38 * MIB) continue;

    // A collection starts at `growth` times the base, or times what the last one kept if that is more.
    words[maxNursery] = MIB;
    words[heapBase] = 2 * MIB;
    floats[growth] = 1.5;
    words[mallocBase] = 4 * MIB;
    return;
  }
  throw new Error("its settings were not found");
}

try {
  tuneCollector();
} catch (error) {
  console.log(`warning: the garbage collector may pause for long (${error}). Build with the versions in package.json.`);
}
