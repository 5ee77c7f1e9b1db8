"""Stands in for `gh` and `glab`, as far as their manuals describe comments. They are kept in $COMMENTS."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("words", nargs="+")
for switch in ("--paginate", "--silent"):
    parser.add_argument(switch, action="store_true")
for option in ("--method", "--field", "--body-file"):
    parser.add_argument(option)
arguments = parser.parse_intermixed_args()
program, *command, target = arguments.words
store = Path(os.environ["COMMENTS"])
comments = json.loads(store.read_text())
ME = {"user": {"login": "github-actions[bot]"}, "author": {"id": 7}}
token = os.environ.get("GH_TOKEN" if program == "gh" else "GITLAB_TOKEN")
file = arguments.body_file or (arguments.field and arguments.field.removeprefix("body=@"))

if not token or (file and token == "read-only"):
    sys.exit("HTTP 403")
if target == "user":
    print(json.dumps(ME["author"]))
elif not file:
    # Each page is an array of its own.
    for page in [[each] for each in comments][: None if arguments.paginate else 1]:
        print(json.dumps(page))
elif command == ["pr", "comment"] or (arguments.method == "POST" and target.endswith("/5/notes")):
    comments.append({"id": len(comments), "body": Path(file).read_text(), **ME})
else:
    route = (
        r"repos/o/r/issues/comments/(\d+)" if program == "gh" else r"projects/1/merge_requests/5/notes/(\d+)"
    )
    assert arguments.method == ("PATCH" if program == "gh" else "PUT")
    comments[int(re.fullmatch(route, target)[1])]["body"] = Path(file).read_text()
store.write_text(json.dumps(comments))
