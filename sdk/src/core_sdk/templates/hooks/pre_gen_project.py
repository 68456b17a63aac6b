import re
import sys

if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", {{ cookiecutter.name | tojson }}):
    sys.exit("A target's name is lower-case letters and digits, joined by single underscores.")
