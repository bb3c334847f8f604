//! Tells the operator what is wrong with an expression, and where.

use std::ops::RangeInclusive;

use cel::IdedExpr;
use cel::common::ast::SourceInfo;

use crate::types::Type;

pub fn place(line: usize, column: usize) -> String {
    if line > 1 { format!("line {line}, column {column}") } else { format!("column {column}") }
}

pub struct Mistake {
    /// Of the part of the expression that it is in.
    id: u64,
    /// The name that is wrong, if any. It stands near that part's operator.
    name: Option<String>,
    pub cause: String,
}

pub type Checked<T> = Result<T, Mistake>;

impl Mistake {
    pub fn new(at: &IdedExpr, cause: impl Into<String>) -> Self {
        Self { id: at.id, name: None, cause: cause.into() }
    }

    pub fn unknown<'a>(at: &IdedExpr, lack: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let typed = name.to_lowercase();
        let likeness =
            |known: &&str| (strsim::normalized_damerau_levenshtein(&typed, &known.to_lowercase()) * 1e6) as u32;
        let hint = known.into_iter().max_by_key(likeness).map(|nearest| format!("; the nearest is `{nearest}`"));
        Self { name: Some(name.to_owned()), ..Self::new(at, format!("{lack} `{name}`{}", hint.unwrap_or_default())) }
    }

    pub fn describe(&self, setting: &str, positions: &SourceInfo) -> String {
        let source = &positions.source;
        let operator = positions.offset_for(self.id).map_or(0, |(start, _)| start as usize);
        let distance =
            |(start, name): &(usize, &str)| start.abs_diff(operator).min((start + name.len()).abs_diff(operator));
        let name = self.name.iter().flat_map(|name| source.match_indices(name.as_str())).min_by_key(distance);

        let before = source.get(..name.map_or(operator, |(start, _)| start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        format!("`{setting}`, {}: {}", place(line, column), self.cause)
    }
}

pub fn expect(at: &IdedExpr, found: &Type, wanted: &Type) -> Checked<()> {
    if found.fits(wanted) { Ok(()) } else { Err(mismatch(at, found, wanted)) }
}

pub fn mismatch(at: &IdedExpr, found: &Type, wanted: &Type) -> Mistake {
    let hint = match (found, wanted) {
        (Type::Text, Type::Number) | (Type::Number, Type::Text) => "; double() and string() convert",
        (Type::List(_), Type::List(_)) => " of other things",
        _ => "",
    };
    Mistake::new(at, format!("this is {found}, and must be {wanted}{hint}"))
}

pub fn check_count(at: &IdedExpr, name: &str, given: usize, taken: RangeInclusive<usize>) -> Checked<()> {
    let (least, most) = (*taken.start(), *taken.end());
    let count = match most {
        _ if taken.contains(&given) => return Ok(()),
        0 => "no arguments".to_owned(),
        1 if least == 1 => "1 argument".to_owned(),
        _ if least == most => format!("{most} arguments"),
        _ => format!("{least} or {most} arguments"),
    };
    Err(Mistake::new(at, format!("`{name}` takes {count}")))
}
