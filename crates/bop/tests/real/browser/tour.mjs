// Uses the web board as a person would. ../browser.rs sets the board up.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { chromium } from "playwright-core";

const [executablePath, url, signals] = process.argv.slice(2);
const browser = await chromium.launch({ executablePath });
const page = await browser.newPage();
page.setDefaultTimeout(90_000);

const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("request", (request) => request.url().startsWith(new URL(url).origin) || faults.push(request.url()));
page.on("dialog", (dialog) => {
  if (dialog.type() !== "confirm") faults.push(dialog.message());
  return dialog.accept();
});

const reaches = (job, state) => page.locator(`#${state} [data-job="${job}"]`).waitFor();
const press = (name) => page.getByRole("button", { name }).press("Enter");
const follow = (name) => page.getByRole("link", { name, exact: true }).press("Enter");
const signal = (name) => writeFileSync(`${signals}/${name}`, "");

async function fitsAPhone() {
  await page.setViewportSize({ width: 360, height: 700 });
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, page.url());
  await page.setViewportSize({ width: 1280, height: 800 });
}

async function background(colorScheme) {
  await page.emulateMedia({ colorScheme });
  return page.evaluate(() => getComputedStyle(document.body).backgroundColor);
}

await page.goto(url);
await reaches("held", "done");
await reaches("slow", "running");
await fitsAPhone();
assert.notEqual(await background("dark"), await background("light"));

// Dealing takes no mouse, and a refusal keeps what was typed.
await page.keyboard.press("n");
await page.keyboard.type("Greet the user");
await page.getByLabel("Id").fill("held");
await page.keyboard.press("Enter");
await page.getByRole("alert").getByText("held").waitFor();
await page.getByLabel("Id").fill("");
await page.keyboard.press("Enter");
await reaches("greet-the-user", "merged");

await follow("<img src=x onerror=alert(1)>");
await page.locator("#diff").getByText("+held").waitFor();
await fitsAPhone();
await press("Approve held");
await page.locator(".job.merged").waitFor();

await follow("Board");
await follow("Do slow.");
await page.getByRole("log").getByText("first words").waitFor();
signal("speak");
await page.getByRole("log").getByText("later words").waitFor();

await follow("Board");
await page.waitForURL(url);
await press("Kill slow");
await reaches("slow", "failed");
assert.equal(await page.evaluate(() => document.activeElement.id), "job-slow");
signal("finish");
await press("Retry slow");
await reaches("slow", "merged");

await follow("Timeline");
await page.locator(".lane .span-failed").waitFor();
assert.equal(await page.locator(".lane .span-gate").count(), 3);
await fitsAPhone();

assert.deepEqual(faults, []);
await browser.close();
