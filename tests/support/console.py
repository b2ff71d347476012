"""Playwright steps and assertions for the console, and a console client without a browser."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import httpx2
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect


def open_page(page, server, path, **query):
    return page.goto(f"{server.url}{path}?{urlencode(query)}".removesuffix("?"))


def click_button(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def sign_in(page, url, token):
    page.goto(f"{url}/console/sign-in")
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def expect_notice(page, text):
    expect(page.get_by_role("status").first).to_contain_text(text)


def expect_error(page, status, text):
    expect(page.get_by_role("alert")).to_contain_text(text)
    assert f"status of {status}" in page.errors.pop()


def assert_page_is_valid(page):
    """Assert no injected markup, non-HTTP link, axe violation or overflow at phone width."""
    page.wait_for_load_state()
    assert page.locator(".pwn, script:not([src]), style, [style], [onerror]").count() == 0
    assert set(page.evaluate("[...document.links].map(a => a.protocol)")) <= {"http:", "https:"}
    violations = Axe().run(page).response["violations"]
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 720})
    rules = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]
    violations += page.evaluate("rules => axe.run({runOnly: rules})", rules)["violations"]
    assert [(violation["id"], violation["nodes"][0]["html"]) for violation in violations] == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.emulate_media(color_scheme="light")
    page.set_viewport_size({"width": 1280, "height": 720})


class ConsoleClient(httpx2.Client):
    """An HTTP client that keeps cookies and submits forms with their CSRF token."""

    def __init__(self, server, token=None):
        super().__init__(base_url=server.url, trust_env=False, timeout=60)
        if token:
            assert self.submit_form("/console/sign-in", token=token).status_code == 303

    def fetch_csrf_token(self):
        return extract_csrf_token(self.get("/console/sign-in"))

    def submit_form(self, path, headers=None, **fields):
        return self.post(path, data={"csrf": self.fetch_csrf_token(), **fields}, headers=headers)

    def is_signed_in(self):
        return "Sign out" in self.get("/console/sign-in").text


def extract_csrf_token(response):
    return re.search(r'name="csrf" value="(\w+)"', response.text)[1]


def run_snippet(script, directory, env=None, input=""):
    """Run `script` in a shell with `ardor` on its `PATH`, assert success and return its output."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        env=os.environ | {"PATH": path} | (env or {}),
        cwd=directory,
        input=input,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert result.returncode == 0, f"{script}\n{result.stdout}\n{result.stderr}"
    return result.stdout
