import { SourceMap } from "node:module";

/** Tells exports.js where each line of the bundle came from, for tracebacks. The glue's lines are left empty. */
function recordOrigins(_options, bundle) {
  const [chunk] = Object.values(bundle);
  const map = new SourceMap(JSON.parse(chunk.map.toString()));
  const origins = chunk.code.split("\n").map((text, line) => {
    const { generatedLine, originalSource, originalLine } = map.findEntry(line, Math.max(text.search(/\S/), 0));
    const file = generatedLine === line && originalSource?.replace("../", "");
    return !file || /^exports\.js$|@bytecodealliance\/|\0/.test(file) ? "" : `${file}:${originalLine + 1}`;
  });
  chunk.code = chunk.code.replace('"ORIGINS OF LINES"', () => JSON.stringify(origins.join("\n")));
}

export default {
  // The gateway provides these imports.
  external: [/^pointsman:/],
  // The engine needs no helpers for `async` or private fields, which would be slow and show in tracebacks.
  transform: { target: "es2022" },
  // Dropping dead code would turn a `throw` at the top level into a puzzling syntax error.
  output: { minify: false, sourcemap: "inline" },
  plugins: [{ name: "origins", generateBundle: recordOrigins }],
};
