//! Reads Azure's, BurstGPT's and Vidur's tables.

use std::io::{Cursor, SeekFrom};

use anyhow::{Context, Result, ensure};
use csv::{Position, ReaderBuilder, StringRecord, Trim};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use pointsman_protocol::text::clip;
use xxhash_rust::xxh3::xxh3_64;

use super::draft::{Draft, Drafts, Flaw, token_count};
use super::row::{Block, Details, MAX_TOKENS, Row};
use super::time_unit::TimeUnit;

pub struct Reader {
    /// The parser is given one line at a time, since making one costs more than reading a line.
    parser: csv::Reader<Cursor<Vec<u8>>>,
    cells: StringRecord,
    names: StringRecord,
    /// The columns of the input and the output.
    lengths: [usize; 2],
    /// Some of Vidur's tables have no times.
    time: Option<usize>,
    /// Some of Vidur's tables have the ids of each prompt's blocks, and their size.
    ids: Option<usize>,
    block: Option<usize>,
    session: Option<usize>,
    model: Option<usize>,
    /// The unit of a time that is a number.
    unit: Option<TimeUnit>,
}

impl Reader {
    /// None if the line is not the header of a trace.
    pub fn after_header(line: &str) -> Option<Self> {
        b",;\t|".iter().find_map(|&delimiter| {
            let mut options = ReaderBuilder::new();
            options.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
            let names = options.from_reader(line.as_bytes()).records().next()?.ok()?;
            let squeezed = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
            let column = |wanted: &str| names.iter().position(|name| squeezed(name) == wanted);
            let of_burst = column("requesttokens").zip(column("responsetokens"));
            let of_vidur = column("numprefilltokens").zip(column("numdecodetokens"));
            let in_seconds = of_burst.or(of_vidur);
            let (input, output) = in_seconds.or(column("contexttokens").zip(column("generatedtokens")))?;
            let time = column("timestamp").or(column("arrivedat"));
            if time.is_none() && of_vidur.is_none() {
                return None;
            }
            Some(Self {
                parser: options.from_reader(Cursor::default()),
                cells: StringRecord::new(),
                lengths: [input, output],
                time,
                ids: column("blockhashids"),
                block: column("blocksize"),
                session: column("sessionid"),
                model: column("model"),
                unit: in_seconds.map(|_| TimeUnit::Seconds),
                names,
            })
        })
    }

    pub fn line(&mut self, drafts: &mut Drafts, line: u64, text: &str) -> Result<()> {
        text.as_bytes().clone_into(self.parser.get_mut().get_mut());
        self.parser.seek_raw(SeekFrom::Start(0), Position::new())?;
        self.parser.read_record(&mut self.cells)?;
        let Self { cells, names, lengths: [input, output], .. } = &*self;
        if cells.iter().all(str::is_empty) || cells == names {
            return Ok(());
        }
        let is_aligned = cells.iter().skip(names.len()).all(str::is_empty);
        ensure!(is_aligned, "it has {} cells, and the header {}", cells.len(), names.len());

        let cell = |at: usize| cells.get(at).unwrap_or_default();
        let wrong = |at: usize, wanted: &str| format!("{} must be {wanted}, not {:?}", &names[at], clip(cell(at), 60));
        let tokens = |at: usize| {
            // 1.000 may be a thousand.
            let is_plain = !cell(at).ends_with(".000");
            let count = cell(at).parse().ok().and_then(token_count).filter(|_| is_plain);
            count.with_context(|| wrong(at, &format!("a whole number from 0 to {MAX_TOKENS}, in digits alone")))
        };
        let time = |at: usize| {
            let number =
                cell(at).parse().ok().filter(|number| (0.0..1e19).contains(number)).map(|number| (number, self.unit));
            let date = || unix_ms(cell(at)).map(|ms| (ms, Some(TimeUnit::Milliseconds)));
            number.or_else(date).with_context(|| wrong(at, "a number, or a time like 2024-05-10 18:17:03.98"))
        };
        let (time, unit) = self.time.map(time).transpose()?.unzip();

        let ids = |at: usize| {
            let ids = cell(at).split(['[', ']', ',', '|', ' ']).filter(|id| !id.is_empty());
            let ids = ids.map(|id| id.parse::<i128>().ok().map(|id| id as u64)).collect::<Option<Vec<_>>>();
            ids.with_context(|| wrong(at, "a list of whole numbers"))
        };
        let ids = self.ids.map(ids).transpose()?;
        let block =
            |at: usize| tokens(at).ok().filter(|size| *size > 0).with_context(|| wrong(at, "a whole number above 0"));
        let block = match self.block {
            Some(at) if ids.is_some() => Some(Block::of_tokens(block(at)?)),
            _ => None,
        };

        let input_tokens = tokens(*input)?;
        let output_tokens = tokens(*output)?;
        if output_tokens == 0 {
            drafts.note(Flaw::NoOutput, line);
        }
        let [session, model] = [self.session, self.model].map(|at| at.map(cell).filter(|text| !text.is_empty()));
        let row = Row {
            input_tokens,
            output_tokens: output_tokens.max(1),
            session: session.map(|name| xxh3_64(name.as_bytes())),
            details: model.map(|name| Details { model: Some(name.to_owned()), ..Details::default() }.into()),
            ..Row::default()
        };
        drafts.push(Draft { line, time, unit: unit.flatten(), block, ids, row, ..Draft::default() })
    }
}

/// A time without seconds is refused, since it has lost them in a spreadsheet.
fn unix_ms(text: &str) -> Option<f64> {
    if text.matches(':').count() < 2 {
        return None;
    }
    let civil = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let time = text.parse::<Timestamp>().ok().or_else(civil)?;
    Some(time.as_microsecond() as f64 / 1e3)
}
