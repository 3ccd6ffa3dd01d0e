"""Run the notebooks: python -m tests.course COMMAND

tour                    print the tour's headline results, and write it as a page
refresh [NOTEBOOK ...]  store new outputs
record [NOTEBOOK ...]   on a GPU: save the results that notebooks show where there is none
"""

import json
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
STORED_TORCH = "2.14.1"
WIDGET = "application/vnd.jupyter.widget-view+json"


def outputs_are_comparable():
    """Stored outputs come from one torch on a machine with no GPU."""
    import torch

    return torch.__version__.split("+")[0] == STORED_TORCH and not torch.cuda.is_available()


def examples(page, fence):
    """The code of a Markdown page's blocks, whose fence matches that pattern."""
    return re.findall(rf"(?ms)^```{fence}\n(.*?)^```$", page.read_text())


def execute(path, afterwards=""):
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(path, as_version=4)
    if afterwards:
        notebook.cells.append(nbformat.v4.new_code_cell(afterwards))
    folder = {"metadata": {"path": str(Path(path).parent)}}
    settings = {"record_timing": False, "coalesce_streams": True, "extra_arguments": ["--log-level=ERROR"]}
    client = NotebookClient(notebook, timeout=600, kernel_name="python3", resources=folder, **settings)
    return client.execute()


def refresh(paths):
    import nbformat

    if not outputs_are_comparable():
        sys.exit(f"Outputs are stored for torch {STORED_TORCH} with no GPU. Run `CUDA_VISIBLE_DEVICES= make refresh`.")
    for path in paths:
        notebook = execute(path)
        notebook.metadata = {
            "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
            "language_info": {"name": "python"},
        }
        for cell in notebook.cells:
            for output in cell.get("outputs", ()):
                output.get("data", {}).pop(WIDGET, None)  # with no kernel it would show "model not found"
        nbformat.write(notebook, path)
        print(f"refreshed {path}")


def record(paths):
    """A cell tagged `saves:VARIABLE:FILE` measures that variable on a GPU, and loads it from data/FILE elsewhere."""
    import torch

    if not torch.cuda.is_available():
        sys.exit("Recording needs a GPU: a timing is never simulated.")
    (ROOT / "notebooks" / "data").mkdir(exist_ok=True)
    for path in paths:
        tags = [tag for cell in json.loads(Path(path).read_text())["cells"] for tag in cell["metadata"].get("tags", ())]
        if saves := [tag.split(":")[1:] for tag in tags if tag.startswith("saves:")]:
            execute(path, "\n".join(f"{variable}.save('data/{file}')" for variable, file in saves))
            print(f"recorded {path}")


def tour():
    from nbconvert import HTMLExporter

    notebook = execute(NOTEBOOKS[0])
    for cell in notebook.cells:
        for output in cell.outputs if "headline" in cell.metadata.get("tags", ()) else ():
            print(output.get("text", output.get("data", {}).get("text/plain", "")).rstrip(), end="\n\n")
    page = ROOT / "build" / "tour.html"
    page.parent.mkdir(exist_ok=True)
    offline = HTMLExporter(require_js_url="", mathjax_url="", mermaid_js_url="", jquery_url="")
    page.write_text(offline.from_notebook_node(notebook)[0], encoding="utf-8")
    print(f"The whole tour is in {page.relative_to(ROOT)}")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["tour"]:
            tour()
        case ["refresh", *names]:
            refresh(names or NOTEBOOKS)
        case ["record", *names]:
            record(names or NOTEBOOKS)
        case _:
            sys.exit(__doc__)
