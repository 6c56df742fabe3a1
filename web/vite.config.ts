import { defineConfig } from "vite";

// One script and one style sheet, with the worker inside the script, so that a replay can hold the page in one file.
export default defineConfig({
  base: "./",
  logLevel: "warn",
  build: {
    outDir: "../src/rikugan/static",
    emptyOutDir: true,
    cssCodeSplit: false,
    modulePreload: false,
    chunkSizeWarningLimit: 2500,
    license: { fileName: "assets/licenses.txt" },
  },
});
