"""Chromium, with a simulated microphone."""

import asyncio
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from testkit.tools import skip_or_fail
from tests.deploy.tools import run
from tests.gateway.harness import until


@pytest.fixture(scope="module")
def chromium():
    if not shutil.which("chromedriver"):
        if os.geteuid() != 0 or not shutil.which("apt-get"):
            skip_or_fail("chromedriver is missing, and installing it takes root and apt-get")
        install = "apt-get install --yes --no-install-recommends -o DPkg::Lock::Timeout=600 chromium chromium-driver"
        run("sh", "-c", f"apt-get update; {install}")
    options = webdriver.ChromeOptions()
    names = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    for flag in ("--headless", "--no-sandbox", f"--host-resolver-rules={names}"):
        options.add_argument(flag)
    for flag in ("ui-for-media-stream", "device-for-media-stream"):
        options.add_argument(f"--use-fake-{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


class Page:
    """Calls the blocking WebDriver in a thread, since the fake engines need the event loop."""

    def __init__(self, driver):
        self._driver = driver

    async def open(self, url):
        await asyncio.to_thread(self._driver.get, url)

    async def run(self, script, *arguments):
        return await asyncio.to_thread(self._driver.execute_script, script, *arguments)

    async def text(self, name):
        return await self.run(
            "const it = document.getElementById(arguments[0]); return it.checkVisibility() ? it.textContent : ''", name
        )

    async def shows(self, name, *texts):
        async def holds():
            shown = await self.text(name)
            return all(text in shown for text in texts)

        await until(holds, 60, pause=0.1)

    async def enter(self, name, text):
        await asyncio.to_thread(lambda: self._driver.find_element(By.ID, name).send_keys(text, Keys.ENTER))

    async def click(self, name):
        await asyncio.to_thread(lambda: self._driver.find_element(By.ID, name).click())

    async def hold(self, name):
        chain = webdriver.ActionChains(self._driver)
        await asyncio.to_thread(lambda: chain.click_and_hold(self._driver.find_element(By.ID, name)).perform())

    async def release(self):
        await asyncio.to_thread(webdriver.ActionChains(self._driver).release().perform)


@pytest.fixture
def page(chromium):
    chromium.get_log("browser")
    yield Page(chromium)
    errors = [
        line for line in chromium.get_log("browser") if line["source"] != "network" and "CORS" not in line["message"]
    ]
    chromium.get("about:blank")
    assert errors == []
