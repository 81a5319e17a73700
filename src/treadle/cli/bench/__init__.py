"""`treadle bench WHAT`: a module for each benchmark."""

from treadle.cli import application

command = application(__name__, "Measure a part of Treadle beside its baseline.")
