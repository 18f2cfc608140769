"""The recipe: what to read, what to compute and where to keep it. See docs/recipe.md."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from cubesep.cube.schema import PAIRS, SPLITS
from cubesep.errors import InputError, unknown_name
from cubesep.formats.maps import MapFile, TemplateFile, UnitName
from cubesep.formats.tables import BandpassFile, TableFile
from cubesep.location import Location, as_location
from cubesep.options import HighPass, Listed, Named, Nside, Options
from cubesep.pipeline.yaml_text import load_yaml
from cubesep.separators.base import Separator
from cubesep.separators.registry import SEPARATORS
from cubesep.sky.simulation import Simulation
from cubesep.stats.base import Analysis
from cubesep.stats.registry import ANALYSES
from cubesep.theory.spectra import Cosmology


def _label(label: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", label):
        raise ValueError(f"the label '{label}' names products: use letters, digits, '_', '-' and '.'")
    return label


_Label = Annotated[str, AfterValidator(_label)]


def _is_file(value: Any) -> bool:
    return not isinstance(value, dict) or "path" in value or "url" in value


class SplitFiles(Options):
    """A file or pattern for each split. One alone is the full mission."""

    full: MapFile | None = None
    hm1: MapFile | None = None
    hm2: MapFile | None = None
    hr1: MapFile | None = None
    hr2: MapFile | None = None
    yr1: MapFile | None = None
    yr2: MapFile | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_is_full(cls, value: Any) -> Any:
        return {"full": value} if _is_file(value) else value

    def by_split(self, defaults: SplitFiles) -> dict[str, MapFile]:
        """These files, and `defaults` for the splits that they do not give."""
        files = {split: file for split in SPLITS if (file := getattr(self, split) or getattr(defaults, split))}
        for pair in PAIRS:
            if (f"{pair}1" in files) != (f"{pair}2" in files):
                raise InputError(f"splits come in pairs: give both {pair}1 and {pair}2, or neither")
        return files


class MonteCarloFiles(Options):
    cmb: MapFile | None = None
    noise: SplitFiles = SplitFiles()


class MaskFiles(Options):
    """Where results are analysed. One file serves both T and P."""

    T: MapFile | None = None
    P: MapFile | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_for_both(cls, value: Any) -> Any:
        return {"T": value, "P": value} if _is_file(value) else value


class Inputs(Options):
    """What can be said for all channels, and again for one."""

    maps: SplitFiles = SplitFiles()
    monte_carlo: MonteCarloFiles = MonteCarloFiles()
    fiducial: SplitFiles = SplitFiles()
    components: dict[_Label, SplitFiles] = Field(default_factory=dict)
    variance: MapFile | None = None
    unit: UnitName | None = None
    pixel_window: bool | None = None
    bandwidth: float | None = Field(None, gt=0, lt=1)
    depth_uk_arcmin: float | None = Field(None, ge=0)
    pol_depth_uk_arcmin: float | None = Field(None, ge=0)
    ell_knee: float | None = Field(None, ge=0)
    knee_slope: float | None = Field(None, lt=0, ge=-6)

    def files(self, kind: str) -> SplitFiles:
        """The files of the "sky", the "fiducial" one, "components.NAME", or the "cmb" or "noise" ensemble."""
        cmb = SplitFiles.model_construct(full=self.monte_carlo.cmb)
        known = {"sky": self.maps, "fiducial": self.fiducial, "cmb": cmb, "noise": self.monte_carlo.noise}
        return known.get(kind) or self.components.get(kind.removeprefix("components."), SplitFiles())


class ChannelSettings(Inputs):
    freq_ghz: float | None = Field(None, gt=0, lt=1e5)
    fwhm_arcmin: float | None = Field(None, ge=0)
    beam: TableFile | None = None
    bandpass: BandpassFile | None = None
    polarized: bool | None = None


class External(ChannelSettings):
    """A CMB map that was made elsewhere: its files, or a `product` of another `store`."""

    mask: MaskFiles = MaskFiles()
    high_pass: HighPass | None = None
    store: Location | None = None
    product: str | None = None

    @model_validator(mode="after")
    def _one_origin(self) -> External:
        if self.store or self.product:
            if self.model_fields_set != {"store", "product"}:
                raise ValueError("a map from another run takes `store` and `product`, and no other key")
        elif not self.maps.full or (self.fwhm_arcmin is None and not self.beam):
            raise ValueError("give `maps` and `fwhm_arcmin`, or `store` and `product`")
        if idle := sorted(self.model_fields_set & {"fiducial", "components", "freq_ghz", "bandpass", "bandwidth"}):
            raise ValueError(f"`{idle[0]}` belongs to a channel, not to a CMB map: remove it")
        return self


class CorrelatedFile(MapFile):
    """A template to correlate with, and the beam that it has."""

    fwhm_arcmin: float = Field(0, ge=0)


class Lower(Options):
    """A lower resolution. An Nside alone has the standard beam."""

    nside: Nside
    fwhm_arcmin: float | None = Field(None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _nside_alone(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"nside": value}


class Output(Options):
    nside: Nside | None = None
    fwhm_arcmin: float | None = Field(None, ge=0)
    high_pass: HighPass | None = None
    polarization: Lower | None = None
    resolutions: Annotated[tuple[Lower, ...], Listed] = ()
    eb: bool = False
    store_ensembles: bool = True
    method_products: bool = True


class AnalysisFiles(Options):
    """The options of analyses that are arrays in Python."""

    maps: dict[_Label, CorrelatedFile] = Field(default_factory=dict)
    weights: MaskFiles = MaskFiles()


class SimulateSettings(Simulation):
    """A simulation, and what of it the run makes and keeps."""

    templates: dict[str, TemplateFile] = Field(default_factory=dict)
    components: Annotated[tuple[str, ...], Listed] = ()
    fiducial: bool = False
    store_ensembles: bool | None = None


def _factor(value: Any) -> Any:
    if value != "measured" and not (re.fullmatch(r"[0-9]*\.?[0-9]+", str(value)) and float(value) > 0):
        raise ValueError(f"must be a positive number or `measured`, not {value!r}")
    return value


class Rescale(Options):
    """Factors on the amplitudes of the cleaned ensembles."""

    cmb: Annotated[Literal["measured"] | float, BeforeValidator(_factor)] | None = None
    noise: Annotated[Literal["measured"] | float, BeforeValidator(_factor)] | None = None


class SourceStore(Location):
    """A store whose input cubes a run reads. By default, all that the recipe lacks, of the last run that has any."""

    run: str | None = None
    take: Annotated[tuple[Literal["maps", "monte_carlo", "fiducial", "components", "mask"], ...], Listed] | None = None


class Recipe(Inputs):
    name: str = Field("run", min_length=1)
    store: Location | None = None
    source: SourceStore | None = None
    instrument: str | None = None
    channels: Annotated[dict[str, ChannelSettings], Named] = Field(default_factory=dict)
    use: Annotated[list[str], Listed] | None = None
    simulate: SimulateSettings | None = None
    cosmology: Cosmology = Cosmology()
    rescale: Rescale = Rescale()
    mask: MaskFiles = MaskFiles()
    lmax: int | None = Field(None, ge=2)
    output: Output = Output()
    report: bool = True
    methods: Annotated[dict[_Label, dict[str, Any]], Named] = Field(default_factory=dict)
    external: dict[_Label, External] = Field(default_factory=dict)
    analyses: Annotated[dict[str, dict[str, Any]], Named] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _one_segment(cls, name: str) -> str:
        if "/" in name or not name.isprintable():
            raise ValueError("a run's name is one line with no '/', as products are named <run>/<product>")
        return name

    @field_validator("methods")
    @classmethod
    def _with_whole_paths(cls, methods: dict[str, dict[str, Any]], info: ValidationInfo) -> dict[str, dict[str, Any]]:
        def parsed(value: Any, key: str) -> Any:
            if not _is_file(value):
                return {str(name): parsed(one, f"{key}.{name}") for name, one in value.items() if one is not None}
            return MapFile.parse(value, "", key, **(info.context or {})).model_dump(mode="json", exclude_defaults=True)

        names = {name for separator in SEPARATORS.values() for name in separator.files}
        return {
            label: {k: parsed(v, f"{label}.{k}") if k in names else v for k, v in options.items() if v is not None}
            for label, options in methods.items()
        }

    @field_validator("analyses")
    @classmethod
    def _with_whole_file_paths(cls, analyses: dict[str, dict[str, Any]], info: ValidationInfo) -> dict[str, Any]:
        for name, options in analyses.items():
            files = {key: options[key] for key in AnalysisFiles.model_fields if key in options}
            parsed = AnalysisFiles.parse(files, "", name, **(info.context or {}))
            analyses[name] = options | parsed.model_dump(mode="json", exclude_defaults=True)
        return analyses

    @property
    def has_only_external(self) -> bool:
        has_sky = self.instrument or self.channels or self.methods or self.maps.full or self.source
        return bool(self.external) and not has_sky

    def gives(self, *kinds: str) -> bool:
        """Whether it names files of any of the kinds that `files` knows, or of any "components"."""
        return any(
            inputs.components if kind == "components" else any(file for _, file in inputs.files(kind))
            for inputs in (self, *self.channels.values())
            for kind in kinds
        )

    @property
    def component_files(self) -> list[str]:
        return list(dict.fromkeys(name for inputs in (self, *self.channels.values()) for name in inputs.components))

    def separator(self, label: str) -> tuple[Separator, dict[tuple[str, ...], MapFile]]:
        """A method, whose options start from the recipe's `output`, `lmax` and `cosmology`; and its files, by key."""
        options = dict(self.methods[label])
        if (method := str(options.pop("method", label))).lower() not in SEPARATORS:
            raise unknown_name("method", method, SEPARATORS)
        kind = SEPARATORS[method.lower()]
        files = dict(_files_in({name: options.pop(name) for name in kind.files if name in options}, ()))
        for keys in files:
            if len(keys) > (3 if keys[0] in kind.by_channel else 1):
                raise InputError(f"methods.{label}.{'.'.join(keys[:-1])} must be one file")
        if arrays := [name for name in options if name in kind.model_fields and kind.model_fields[name].exclude]:
            raise InputError(f"methods.{label}.{arrays[0]} is an array, which only Python can give: remove it")
        if "cosmology" in kind.model_fields:
            options.setdefault("cosmology", self.cosmology)
        output = self.output.model_dump(include={"nside", "fwhm_arcmin", "high_pass"})
        return kind.parse({**output, "lmax": self.lmax, **options}, "", f"methods.{label}"), files

    def analysis(self, name: str) -> Analysis:
        if name not in ANALYSES:
            raise unknown_name("analysis", name, ANALYSES)
        files = set(AnalysisFiles.model_fields) & set(ANALYSES[name].wants)
        options = {key: value for key, value in self.analyses[name].items() if key not in files}
        if "cosmology" in ANALYSES[name].model_fields:
            options.setdefault("cosmology", self.cosmology)
        return ANALYSES[name].parse(options, "", f"analyses.{name}")

    def analysis_files(self, name: str) -> AnalysisFiles:
        return AnalysisFiles(
            **{key: one for key, one in self.analyses[name].items() if key in AnalysisFiles.model_fields}
        )

    def as_yaml(self) -> str:
        """The recipe as it is stored: with absolute paths, so that it runs from anywhere."""
        given = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return yaml.safe_dump(
            {"name": self.name, **_short_locations(given)}, sort_keys=False, allow_unicode=True, width=200
        )


def _files_in(tree: Mapping[str, Any], keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], MapFile]]:
    for key, value in tree.items():
        yield from [((*keys, key), MapFile(**value))] if _is_file(value) else _files_in(value, (*keys, key))


def _short_locations(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return value["url"] if list(value) == ["url"] else {key: _short_locations(item) for key, item in value.items()}


def load_recipe(source: Any) -> Recipe:
    """A checked recipe from a file, or from a mapping whose relative paths start at the working folder."""
    if isinstance(source, Mapping):
        values, origin, folder = dict(source), "the recipe", ""
    else:
        location = as_location(source)
        origin = location.url
        if location.is_local and isinstance(source, str | Path):  # a link stands for the recipe, in the link's folder
            named = Path(str(source).removeprefix("file://")).expanduser()
            origin = str(named.parent.resolve() / named.name)
        folder = origin.rpartition("/")[0] or "/"
        values = load_yaml(location.read_text(), origin)
        if not isinstance(values, dict):
            raise InputError(f"{origin} is not a recipe: `cubesep init` prints one to start from")
        values["name"] = values.get("name") or PurePosixPath(origin).stem
    recipe = Recipe.parse(values, origin, folder=folder)
    try:
        for label in recipe.methods:
            recipe.separator(label)
        for name in recipe.analyses:
            recipe.analysis(name)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None
    return recipe
