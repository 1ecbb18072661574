//! Reads one file of a configuration into its tables.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{self, Path, PathBuf};

use farblock_target::{Error, limits};
use toml::de::{DeTable, Deserializer};

use super::ConfigError;
use super::diagnostic::Diagnostic;
use super::schema::TargetTable;

/// Far more than the maximum number of volumes needs. The limit is for an image that is given as
/// the configuration by mistake.
const MAX_BYTES: u64 = 16 << 20;
/// Keys, values, punctuation, runs of spaces, comments and line ends. The parser takes up to some
/// hundred bytes for each, so they are counted first.
pub(super) const MAX_TOKENS: usize = 1_000_000;

/// The keys that an included file may have.
const INCLUDABLE: [&str; 2] = ["volume", "host-group"];

/// What is left of the limits, which hold for all files together.
pub(super) struct Budget {
    bytes: u64,
    tokens: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            bytes: MAX_BYTES,
            tokens: MAX_TOKENS,
        }
    }
}

/// What is needed of a file once it has been parsed.
pub(super) struct Source {
    name: String,
    /// Where its relative paths start.
    base: PathBuf,
    line_ends: Vec<usize>,
}

/// A line of a file.
#[derive(Debug)]
pub(super) struct Location {
    file: String,
    line: usize,
}

impl Location {
    pub(super) fn error(self, cause: impl Display) -> ConfigError {
        ConfigError::Invalid {
            file: self.file,
            line: self.line,
            cause: cause.to_string(),
        }
    }
}

impl Source {
    pub(super) fn read(
        path: &Path,
        is_included: bool,
        budget: &mut Budget,
    ) -> Result<(Self, TargetTable), ConfigError> {
        let file = || path.display().to_string();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(budget.bytes).read_to_end(&mut bytes))
            .map_err(unreadable(path))?;
        budget.bytes -= bytes.len() as u64;
        if budget.bytes == 0 {
            return Err(ConfigError::TooLarge { file: file() });
        }
        // TOML does not allow a lone CR as a line end.
        let text = decode(&bytes).replace("\r\n", "\n").replace('\r', "\n");
        drop(bytes);
        let tokens = toml_parser::Source::new(&text)
            .lex()
            .take(budget.tokens + 1)
            .count();
        let left = budget.tokens.checked_sub(tokens);
        budget.tokens = left.ok_or_else(|| ConfigError::TooManyTokens { file: file() })?;
        let source = Self {
            name: file(),
            base: path::absolute(path)
                .map_err(unreadable(path))?
                .with_file_name(""),
            line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
        };
        let table = parse(&text, is_included).map_err(|diagnostic| source.error(diagnostic))?;
        Ok((source, table))
    }

    pub(super) fn locate(&self, offset: usize) -> Location {
        Location {
            file: self.name.clone(),
            line: 1 + self.line_ends.partition_point(|&end| end < offset),
        }
    }

    pub(super) fn error(&self, diagnostic: Diagnostic) -> ConfigError {
        self.locate(diagnostic.offset).error(diagnostic.message)
    }

    /// A path that the file names. Drops `.` components and repeated slashes, so that a reload does
    /// not take them for a change.
    pub(super) fn resolve(&self, path: &Path) -> PathBuf {
        if farblock_target::is_rbd(path) {
            return path.into();
        }
        self.base.join(path).components().collect()
    }
}

/// The `*.toml` files of a directory, in the order of their names. Editors' hidden files are left out.
pub(super) fn files_in(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)? {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let is_toml = path
            .extension()
            .is_some_and(|it| it.eq_ignore_ascii_case("toml"));
        files.extend((is_toml && !name.as_encoded_bytes().starts_with(b".")).then_some(path));
    }
    files.sort();
    Ok(files)
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> ConfigError {
    move |error| ConfigError::Unreadable {
        file: path.display().to_string(),
        cause: error.to_string(),
    }
}

/// Decodes UTF-8, or UTF-16 that has a byte-order mark. An invalid byte becomes U+FFFD, which a
/// comment may hold and a value may not.
fn decode(bytes: &[u8]) -> String {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length(bytes.len());
    let mut text = String::with_capacity(capacity.expect("the file's size is limited"));
    // `last = false` ignores an incomplete final character, such as the one-byte newline that a
    // Unix editor appends to UTF-16.
    let _ = decoder.decode_to_string(bytes, &mut text, false);
    text
}

fn parse(text: &str, is_included: bool) -> Result<TargetTable, Diagnostic> {
    let document = DeTable::parse(text).map_err(|error| Diagnostic::syntax(text, &error))?;
    let root = document.get_ref();
    // A full disk or an interrupted editor leaves an empty file, and reloading that would remove
    // its volumes.
    if is_included && text.trim().is_empty() {
        return Err(Diagnostic::new(
            0..0,
            "the file is empty; delete it, or put a comment in it",
        ));
    } else if !is_included && root.is_empty() {
        return Err(Diagnostic::new(
            0..0,
            "the file sets nothing; give it `listen` or a [[volume]]",
        ));
    }
    let tables = root.get("volume").and_then(|it| it.get_ref().as_array());
    if let Some(one_too_many) = tables.and_then(|tables| tables.get(limits::VOLUMES)) {
        return Err(Diagnostic::new(one_too_many.span(), Error::TooManyVolumes));
    }
    let misplaced = root
        .keys()
        .find(|key| is_included && !INCLUDABLE.contains(&&**key.get_ref()));
    let misplaced = misplaced.map(toml::Spanned::span);
    let table = serde_path_to_error::deserialize(Deserializer::from(document));
    let table = table.map_err(|error| Diagnostic::schema(&error))?;
    let message =
        "an included file has only [[volume]] and [[host-group]]; move this to the main file";
    misplaced.map_or(Ok(table), |span| Err(Diagnostic::new(span, message)))
}
