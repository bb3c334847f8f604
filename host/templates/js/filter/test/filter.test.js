import assert from "node:assert/strict";
import test from "node:test";

import Filter from "../filter.js";
import { keep, keepAll } from "../pointsman.js";
import { request, workers } from "./kit.js";

test("only the region's requests are narrowed", () => {
  const fleet = workers(2, { labels: { region: [undefined, "eu"] } });
  assert.deepEqual(new Filter({}).apply(request({ headers: { "x-region": "EU" } }), fleet), keep([false, true]));
  assert.deepEqual(new Filter({}).apply(request(), fleet), keepAll());
});
