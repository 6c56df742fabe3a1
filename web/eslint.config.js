import js from "@eslint/js";
import hooks from "eslint-plugin-react-hooks";
import { defineConfig } from "eslint/config";
import ts from "typescript-eslint";

const PARTS = "explore|chat|probe|prune|diff|features|why";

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
    // A workspace adds its fields to the store's interfaces by merging an empty one into each.
    rules: { "@typescript-eslint/no-empty-object-type": ["error", { allowInterfaces: "with-single-extends" }] },
  },
  {
    // The shell knows the workspaces only through shell/workspaces.ts.
    files: ["src/{charts,shell}/**"],
    ignores: ["**/*.test.ts"],
    rules: {
      "no-restricted-syntax": [
        "error",
        {
          selector: `ImportDeclaration[source.value=/\\.\\.\\u002F(${PARTS})\\b/]`,
          message: "The shell imports no workspace. Add what it needs to the declaration in shell/workspaces.ts.",
        },
        {
          selector: `:matches(Literal[value=/^(${PARTS})$/], MemberExpression[property.name=/^(${PARTS})$/])`,
          message: "The shell names no workspace. Add what it needs to the declaration in shell/workspaces.ts.",
        },
      ],
    },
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
