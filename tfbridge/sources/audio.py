"""Sound files."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tfbridge.audio.containers import BadSound, format_of
from tfbridge.audio.decoding import UNKNOWN_FRAMES, Header, check, opened
from tfbridge.columns.kinds import Column
from tfbridge.columns.sounds import Sounds
from tfbridge.errors import Error, RowError, extra
from tfbridge.features import Audio
from tfbridge.order.refs import Integers
from tfbridge.sources.labelled import LabelledDataset, LabelsLike, labelled_files
from tfbridge.sources.media_files import SOUND_FILES
from tfbridge.sources.whole_files import WholeFiles
from tfbridge.storage.cache import Entry
from tfbridge.storage.files import StorageOptions
from tfbridge.storage.patterns import Files

_FILES_IN_AN_ENTRY = 512  # an entry for each would cost as much as reading its header
_HEAD_BYTES = 16


class AudioSource(WholeFiles):
    field, noun = "audio", "a sound"

    def open(self) -> None:
        self._headers: dict[int, Integers] = {}

    def column(self, files: list[bytes]) -> Column:
        return Sounds(files, self.features[self.field])

    def lengths(self, file: int, field: str) -> Integers | None:
        if field != self.field:
            return None
        size = 1 if self.remote else _FILES_IN_AN_ENTRY
        if (first := file - file % size) not in self._headers:
            self._headers[first] = self._cached(range(first, min(first + size, len(self.files))))
        header, declared = (
            Header(*self._headers[first][file - first].tolist()),
            self.features[field],
        )
        with suppress(BadSound):  # loading it will say what is wrong
            if header.rate:
                check(header, declared, None)
                return np.array([header.length(declared)])
        return None

    def describe(self) -> str:
        return "audio"

    def _cached(self, files: range) -> Integers:
        stamps = [self.stamp(file) for file in files]
        names = [stamp and stamp[0] for stamp in stamps]
        entry = Entry("sound headers 1", repr(names), stamps)
        headers = entry.built(lambda: np.array([*map(self._header, files)], np.int64).ravel())
        return headers.reshape(-1, 3)

    def _header(self, file: int) -> Header:
        """Zeros for a bad file. Only WAV and FLAC can be trusted to state their length."""
        with extra("soundfile", "audio"):
            import soundfile

        with self.file(file).pinned().open() as stream, suppress(soundfile.SoundFileError):
            if format_of(stream.read(_HEAD_BYTES)) in ("WAV", "FLAC"):
                stream.seek(0)
                with soundfile.SoundFile(stream) as sound:
                    if 0 < sound.frames < UNKNOWN_FRAMES:
                        return Header(sound.frames, sound.samplerate, sound.channels)
        try:
            return opened(self.content(file, 0))[1]
        except (BadSound, Error, RowError):
            return Header(0, 0, 0)


class AudioDataset(LabelledDataset):
    """Sound files, as `audio` (float32 [samples, channels]) and `index` (the place in `files`).

    ```python
    words = tb.AudioDataset("sounds", labels="folder", rate=16000)
    batches = words.shuffle().bucket("audio", batch_size=32, pad=0)
    ```

    Args:
        files: a path, glob, directory or a list of these. The format is told from content.
        labels: adds `label`. One for each file, or `"folder"` to number the class folders.
        classes: the name of each label, in order. Give every split the same.
        rate: resample to this. Without it, a file whose rate is not the first's is refused.
        channels: 1 gives the mean of a file's channels.
        length: cut or pad with zeros to so many samples.
        on_error: `"skip"` logs a damaged file and reads on.
        max_errors: how many different faults one reader may skip in a pass.
        with_key: add `key`, the file's path; or a field of this name.
        with_index: a second name for `index`.
        storage_options: for fsspec, such as credentials or an endpoint.
    """

    def __init__(
        self,
        files: Files,
        *,
        labels: LabelsLike = None,
        classes: Sequence[str] | None = None,
        rate: int | None = None,
        channels: int = 1,
        length: int | None = None,
        on_error: str = "raise",
        max_errors: int = 100,
        with_key: bool | str = False,
        with_index: bool | str = False,
        storage_options: StorageOptions = None,
    ) -> None:
        audio = Audio(rate=rate, channels=channels, length=length)
        paths, self._labels = labelled_files(
            files, storage_options, wanted=SOUND_FILES, labels=labels, classes=classes
        )
        super().__init__(
            AudioSource(paths, storage_options, audio, self._labels),
            on_error=on_error,
            max_errors=max_errors,
            with_key=with_key,
            with_index=with_index,
        )
