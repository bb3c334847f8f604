"""Uses the dashboard of dashboard.rs's gateway in Chromium, and leaves screenshots in a folder."""

import sys

from playwright.sync_api import expect, sync_playwright

chromium, url, key, hostile, folder = sys.argv[1:]
expect.set_options(timeout=60_000)


def visit(browser, scheme):
    page = browser.new_page(color_scheme=scheme, viewport={"width": 1400, "height": 900})
    errors, asked = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: asked.append(request.url))
    page.goto(f"{url}/dashboard/")
    expect(page.get_by_label("Admin key")).to_be_focused()
    for typed in ["wrong", "bell\x07key", key]:
        page.get_by_label("Admin key").fill(typed)
        page.get_by_role("button", name="Show").click()
        expect(page.get_by_role("alert")).to_be_visible(visible=typed != key)

    expect(page.locator("#totals")).to_contain_text("1,000 / 1,000")
    expect(page.locator("#map i")).to_have_count(1000)
    expect(page.locator("#policies td", has_text=hostile)).to_have_count(1)
    expect(page.locator("#first-token")).to_contain_text("policy scripted")
    page.screenshot(path=f"{folder}/dashboard-{scheme}.png")
    page.get_by_label("Filter the workers").fill("@999")
    expect(page.locator("#workers tbody tr")).to_have_count(1)

    for row, request_id in enumerate([hostile, ".."]):
        page.locator("#decisions tbody tr").nth(row).click()
        expect(page.locator("dialog h3")).to_have_text(request_id)
        expect(page.locator("dialog tbody tr")).to_have_count(1000)
        expect(page.locator("dialog tr.chosen")).to_contain_text("@999")
        expect(page.locator("dialog th").last).to_have_text(hostile)
        page.screenshot(path=f"{folder}/decision-{scheme}.png")
        page.get_by_role("button", name="Close").click()

    assert page.title() == "Pointsman" and page.locator("img").count() == 0
    assert not errors, errors
    assert all(address.startswith(url) for address in asked), asked
    return page.evaluate("getComputedStyle(document.body).color")


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=chromium)
    assert visit(browser, "light") != visit(browser, "dark")
