"""The stage of a save that notes which code wrote it, and adds that code's source on request."""

from __future__ import annotations

import dataclasses

from recordable.checkpoint.plan import File, WritePlan
from recordable.engine.context import SaveContext
from recordable.format import layout
from recordable.format.manifest import Code
from recordable.names import stored_package_of
from recordable.provenance.bundle import bundle, one_version_each
from recordable.provenance.digests import digests_of
from recordable.provenance.repository import provenance


def stamp(plan: WritePlan, context: SaveContext) -> WritePlan:
    named, wanted = one_version_each(context.classes, context.namesakes.values()), context.options.code
    manifest = dataclasses.replace(plan.manifest, provenance=provenance(), sources=digests_of(named))
    named |= context.registered_types
    if not (any(map(stored_package_of, named.values())) if wanted is None else wanted):
        return WritePlan(plan.files, manifest)
    code = bundle(named, manifest.packages, takes_own=bool(wanted))
    context.code_shortfalls += code.shortfalls
    context.code_shortfalls += [f"what the pickle at {each} imports is left out" for each in context.pickled]
    files = [File.of(f"{layout.CODE}/{path}", content) for path, content in code.files.items()]
    return WritePlan([*plan.files, *files], dataclasses.replace(manifest, code=Code(code.without)))
