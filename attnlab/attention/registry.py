"""The names of replaceable parts, and the descriptions of their settings."""

from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar, cast

Part = TypeVar("Part")
Class = TypeVar("Class", bound=type)
_GALLERY = "attnlab.mechanisms."


class Registry(Generic[Part]):
    """Maps the names that configs use to the subclasses of one base class."""

    instances: ClassVar[list["Registry"]] = []

    def __init__(self, base: type[Part]) -> None:
        self.instances.append(self)
        self._base = base
        self.classes: dict[str, type[Part]] = {}
        self._built_in: dict[str, type[Part]] = {}
        self.noun = base.__name__.lower()

    def register(self, name: str) -> Callable[[Class], Class]:
        """Returns a class decorator that registers a part under `name`.

        A user's name may be registered again, as happens when a notebook cell runs twice. So may a
        name from the gallery, whose files are there to be copied and changed.
        """
        if not isinstance(name, str):
            raise TypeError(f'Give the {self.noun} a name: @register_{self.noun}("name").')

        def decorate(cls: Class) -> Class:
            if not issubclass(cls, self._base):
                raise TypeError(f"{cls.__name__} must be a subclass of {self._base.__name__}.")
            taken = self._built_in.get(name)
            if name == "none" or (taken and not taken.__module__.startswith(_GALLERY)):
                raise ValueError(f"The {self.noun} name {name!r} is built in. Choose another.")
            if cls.__module__.startswith("attnlab.") and not taken:
                self._built_in[name] = cls
            self.classes[name] = cls
            return cast(Class, cls)

        return decorate

    def built_in(self) -> dict[str, type[Part]]:
        """Returns attnlab's own classes, even those whose names a plugin has taken."""
        return dict(self._built_in)

    def names(self) -> list[str]:
        return list(self.classes)

    def __getitem__(self, name: str) -> type[Part]:
        if name not in self.classes:
            raise ValueError(
                f"There is no {self.noun} called {name!r}. Choose from {', '.join(self.classes)}."
            )
        return self.classes[name]

    def factory(self, part: str | Callable[..., Part]) -> Callable[..., Part]:
        """Returns the constructor for a name. A constructor is returned as it is."""
        return self[part] if isinstance(part, str) else part


def setting(meaning: str, **facts: object) -> dict[str, object]:
    """Describes a constructor's keyword, as in `size: Annotated[int, setting("...")] = 3`.

    `facts` are fields of `attnlab.config.settings.Setting`, such as `at_least`.
    """
    return {"meaning": meaning, **facts}
