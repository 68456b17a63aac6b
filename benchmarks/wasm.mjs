// Races an export against onnxruntime-web, each on one thread. wasm.py runs it in the export's folder.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const ort = createRequire(`${process.argv[2]}/`)("onnxruntime-web");
const { arrays, inputs, open } = await import(pathToFileURL("net.mjs"));
ort.env.wasm.numThreads = 1;

const load = ({ dtype }, n) => new arrays[dtype](new Uint8Array(readFileSync(`${n}.bin`)).buffer);
const given = Object.fromEntries(inputs.map((x, n) => [x.name, load(x, n)]));
const feeds = Object.fromEntries(inputs.map((x) => [x.name, new ort.Tensor(x.dtype, given[x.name], x.shape)]));
const model = await open(readFileSync("net.wasm"), readFileSync("net.weights"));
const session = await ort.InferenceSession.create(readFileSync("net.onnx"), { executionProviders: ["wasm"] });
const contenders = {
  ours: async () => model.run(given)[0],
  theirs: async () => (await session.run(feeds))[session.outputNames[0]].data,
};

const [found, expected] = [await contenders.ours(), await contenders.theirs()];
const norm = (term) => Math.sqrt(expected.reduce((sum, _, n) => sum + term(n) ** 2, 0));
const error = norm((n) => found[n] - expected[n]) / norm((n) => expected[n]);
if (!(error < 1e-4)) throw new Error(`the results differ by ${error}`);

// The first round lets the engine replace its quick code with its optimised code.
const times = { ours: [], theirs: [] };
for (let round = 0; round < 5; round++)
  for (const [name, run] of Object.entries(contenders))
    for (let count = 0, end = performance.now() + 700; count < 2 || performance.now() < end; count++) {
      const start = performance.now();
      await run();
      if (round) times[name].push(performance.now() - start);
    }
const median = (numbers) => numbers.sort((a, b) => a - b)[numbers.length >> 1];
console.log(JSON.stringify([median(times.ours), median(times.theirs), ort.env.versions.web]));
