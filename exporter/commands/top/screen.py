"""Puts the frames on a terminal, and hands its keys to the table."""

from __future__ import annotations

from prompt_toolkit import Application
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.layout import FormattedTextControl, Layout, Window

from exporter.commands.top import frame
from exporter.commands.top.cells import Glyphs
from exporter.commands.top.table import Table

REDRAW_SECONDS = 0.5
NAMED_KEYS = (
    "up",
    "down",
    "left",
    "right",
    "pageup",
    "pagedown",
    "home",
    "end",
    "enter",
    "escape",
    "backspace",
)


def application(state: Table, glyphs: Glyphs) -> Application[None]:
    def text() -> StyleAndTextTuples:
        size = app.output.get_size()
        lines = frame.screen(state, size.columns, size.rows, glyphs)
        return [*(piece for line in lines[:-1] for piece in (*line, ("", "\n"))), *lines[-1]]

    def press(key: str) -> None:
        if not (state.press(key, app.output.get_size().rows - frame.OTHER_LINES) or app.is_done):
            app.exit()

    def on_character(event: KeyPressEvent) -> None:
        if event.data.isprintable():
            press(event.data)

    keys = KeyBindings()
    keys.add(Keys.Any)(on_character)
    keys.add("c-c")(lambda _: app.exit())
    keys.add("c-z")(lambda _: app.suspend_to_background())
    for name in NAMED_KEYS:
        keys.add(name, eager=True)(lambda _, name=name: press(name))
    window = Window(FormattedTextControl(text, show_cursor=False), always_hide_cursor=True)
    app: Application[None] = Application(
        Layout(window), key_bindings=keys, full_screen=True, refresh_interval=REDRAW_SECONDS
    )
    # How long an escape may be the start of another key's sequence.
    app.ttimeoutlen = 0.05
    return app
