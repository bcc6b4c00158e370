from immo.settings import Settings


class DataSettings(Settings):
    path: str | None = None
    """A benchmark's folder, or a folder of such folders (--data). Default: the Hub."""
