import js from "@eslint/js";
import hooks from "eslint-plugin-react-hooks";
import { defineConfig } from "eslint/config";
import ts from "typescript-eslint";

export default defineConfig(
  js.configs.recommended,
  ts.configs.strict,
  hooks.configs.flat.recommended,
  {
    files: ["src/**/*.{ts,tsx}"],
    ignores: ["**/*.test.ts"],
    languageOptions: { parserOptions: { projectService: true } },
    rules: { "@typescript-eslint/no-floating-promises": "error", "@typescript-eslint/await-thenable": "error" },
  },
  {
    // The store, the sources and the commands work without React.
    files: ["src/api/**", "src/*/{state,commands}/**"],
    rules: { "no-restricted-imports": ["error", { patterns: ["react", "**/widgets/*", "**/panel/*", "**/scene/*"] }] },
  },
  {
    // The agent's tools have no way to the camera, nor to a person's entry to the store.
    files: ["src/agent/**"],
    ignores: ["**/*.test.ts"],
    rules: {
      "no-restricted-imports": [
        "error",
        {
          patterns: [
            { group: ["**/hand/*", "**/widgets/*"] },
            { group: ["**/prune/state/acting"], importNames: ["act"] },
          ],
        },
      ],
    },
  },
);
