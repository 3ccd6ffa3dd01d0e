"""Records as text, HTML and figures. Importing this registers the views, so it must stay light:

pandas, matplotlib and Pygments are imported where they are used.
"""

from toolkit.views import (  # noqa: F401
    accuracy,
    benchmark,
    check,
    code,
    compilation,
    difference,
    graph,
    machine,
    op,
    passes,
    profile,
    sweep,
    timing,
    tuning,
)
