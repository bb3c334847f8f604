//! Tells the operator what is wrong with an expression, and where.

use std::ops::RangeInclusive;

use cel::IdedExpr;
use cel::common::ast::SourceInfo;

use crate::types::Type;

pub fn place(line: usize, column: usize) -> String {
    if line > 1 { format!("line {line}, column {column}") } else { format!("column {column}") }
}

pub struct Mistake {
    /// The parser's id of the subexpression that has the mistake.
    id: u64,
    /// The name that is wrong, if any. The parser gives only the position of the operator beside it.
    name: Option<String>,
    pub cause: String,
}

pub type Checked<T> = Result<T, Mistake>;

impl Mistake {
    pub fn new(at: &IdedExpr, cause: impl Into<String>) -> Self {
        Self { id: at.id, name: None, cause: cause.into() }
    }

    /// A name that is not among `known`. The message is `complaint`, then the name, then the most similar known name.
    pub fn unknown<'a>(at: &IdedExpr, complaint: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        let typed = name.to_lowercase();
        let similarity =
            |known: &&str| (strsim::normalized_damerau_levenshtein(&typed, &known.to_lowercase()) * 1e6) as u32;

        let mut cause = format!("{complaint} `{name}`");
        if let Some(nearest) = known.into_iter().max_by_key(similarity) {
            cause += &format!("; the nearest is `{nearest}`");
        }
        Self { id: at.id, name: Some(name.to_owned()), cause }
    }

    pub fn describe(&self, setting: &str, positions: &SourceInfo) -> String {
        let before = positions.source.get(..self.offset(positions)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let column = before.chars().rev().take_while(|c| *c != '\n').count() + 1;
        format!("`{setting}`, {}: {}", place(line, column), self.cause)
    }

    /// Where the mistake is in the source: at the wrong name that is nearest to the operator, or else at the operator.
    fn offset(&self, positions: &SourceInfo) -> usize {
        let operator = positions.offset_for(self.id).map_or(0, |(start, _)| start as usize);
        let Some(name) = &self.name else { return operator };

        let distance = |start: &usize| start.abs_diff(operator).min((start + name.len()).abs_diff(operator));
        let starts = positions.source.match_indices(name.as_str()).map(|(start, _)| start);
        starts.min_by_key(distance).unwrap_or(operator)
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

/// Checks the number of arguments in a call.
pub fn check_count(at: &IdedExpr, name: &str, given: usize, allowed: RangeInclusive<usize>) -> Checked<()> {
    if allowed.contains(&given) {
        return Ok(());
    }

    let (least, most) = allowed.into_inner();
    let count = match most {
        0 => "no arguments".to_owned(),
        1 if least == 1 => "1 argument".to_owned(),
        _ if least == most => format!("{most} arguments"),
        _ => format!("{least} or {most} arguments"),
    };
    Err(Mistake::new(at, format!("`{name}` takes {count}")))
}
