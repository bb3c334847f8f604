// Lets tests import the rule, by putting the kit where the build puts the gateway's bindings.

import { register } from "node:module";

const kit = JSON.stringify(import.meta.resolve("./kit.js"));
const hook = `export const resolve = (name, context, next) => next(name.startsWith("pointsman:") ? ${kit} : name, context);`;
register(`data:text/javascript,${encodeURIComponent(hook)}`);
