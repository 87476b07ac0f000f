"""A build that boxes start from without another look at its Dockerfile or its context."""

from dataclasses import dataclass, replace

from ..model.spec import Spec, with_build


@dataclass(frozen=True)
class FinishedBuild:
    """An `image` for `create`, on the provider that built it. `spec` is what the builder returned."""

    spec: Spec

    def apply(self, spec: Spec) -> Spec:
        assert self.spec.built is not None
        return with_build(replace(spec, image=self.spec.image, snapshot=self.spec.snapshot), self.spec.built)
