import assert from "node:assert/strict";
import test from "node:test";

import { route } from "../pointsman.js";
import Policy from "../policy.js";
import { request, workers } from "./kit.js";

test("a cached prompt outweighs a little load", () => {
  const fleet = workers(2, { inFlight: [0, 2], cachedTokens: [0, 3000] });
  assert.deepEqual(new Policy({}).select(request({ promptTokens: 4000 }), fleet), route(1, "least_work"));
  assert.deepEqual(fleet.annotations.cost, [4000, 2000]);
});

test("an avoided worker is passed over", () => {
  const fleet = workers(2, { inFlight: [0, 9], labels: { url: ["http://a", "http://b"] } });
  assert.deepEqual(new Policy({ avoid: "http://a" }).select(request(), fleet), route(1, "least_work"));
});
