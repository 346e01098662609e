"""What any command needs of a home, whether or not a console runs on it."""

from pathlib import Path

from .catalog.catalog import Catalog
from .engines.registry import Engines
from .home import Home
from .planning.copies import QuantizedCopies
from .planning.planner import LaunchPlanner
from .settings.saved import SavedSettings
from .store.database import Database
from .store.requests import RequestLog
from .store.runs import RunLog


class Workspace:
    def __init__(self, home: Home, model_dirs: list[Path]) -> None:
        self.home = home.create()
        self.database = Database(home.database)
        self.settings = SavedSettings(self.database)
        self.requests = RequestLog(self.database)
        self.runs = RunLog(self.database)
        self.catalog = Catalog(model_dirs, home.models, lambda name: self.settings.of(name).kind)
        self.engines = Engines(home.engines)
        self.copies = QuantizedCopies(home.quantized)
        self.planner = LaunchPlanner(self.catalog, self.engines, self.copies)

    def remove_engine(self, name: str) -> None:
        models = self.settings.by_model.items()
        self.engines.remove(name, [model for model, saved in models if saved.engine == name])
