//! Reads Prometheus's text format. A page has hundreds of lines and few are wanted, so a line is
//! taken apart only on request. What is malformed reads as absent.

/// A line that is no comment.
pub struct Sample<'a>(pub &'a [u8]);

pub fn samples(page: &[u8]) -> impl Iterator<Item = Sample<'_>> {
    let page = page.strip_prefix("\u{feff}".as_bytes()).unwrap_or(page);
    let mut start = 0;
    let lines = memchr::memchr_iter(b'\n', page).chain([page.len()]).map(move |end| {
        let line = &page[start..end];
        start = end + 1;
        line.trim_ascii()
    });
    lines.filter(|line| line.first().is_some_and(|&first| first != b'#')).map(Sample)
}

impl<'a> Sample<'a> {
    pub fn name(&self) -> &'a [u8] {
        &self.0[..memchr::memchr3(b'{', b' ', b'\t', self.0).unwrap_or(self.0.len())]
    }

    pub fn parse(&self) -> Option<Series<'a>> {
        let mut rest = std::str::from_utf8(&self.0[self.name().len()..]).ok()?.trim_start();
        let mut labels = "";
        if let Some(inside) = rest.strip_prefix('{') {
            let mut after = inside;
            while next_label(&mut after).is_some() {}
            labels = &inside[..inside.len() - after.len()];
            rest = after.trim_start_matches([',', ' ', '\t']).strip_prefix('}')?;
        }
        // A timestamp may follow.
        Some(Series { labels, value: rest.split_ascii_whitespace().next()?.parse().ok()? })
    }
}

pub struct Series<'a> {
    labels: &'a str,
    pub value: f64,
}

impl<'a> Series<'a> {
    /// The value as written, with its escapes.
    pub fn label(&self, name: &str) -> Option<&'a str> {
        self.labels().find(|(its_name, _)| *its_name == name).map(|(_, value)| value)
    }

    pub(super) fn labels(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let mut rest = self.labels;
        std::iter::from_fn(move || next_label(&mut rest))
    }

    pub fn number(&self, label: &str) -> Option<f64> {
        self.label(label)?.parse().ok()
    }
}

fn next_label<'a>(rest: &mut &'a str) -> Option<(&'a str, &'a str)> {
    let (name, after) = rest.split_once('=').filter(|(name, _)| !name.contains('}'))?;
    let quoted = after.trim_start().strip_prefix('"')?;
    let mut escaped = false;
    let end = quoted.bytes().position(|byte| {
        let ends = byte == b'"' && !escaped;
        escaped = byte == b'\\' && !escaped;
        ends
    })?;
    *rest = &quoted[end + 1..];
    Some((name.trim_matches([',', ' ', '\t']), &quoted[..end]))
}

/// A label's value as it was meant.
pub fn unescape(written: &str) -> String {
    let mut chars = written.chars();
    let next = || match chars.next()? {
        '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped }),
        plain => Some(plain),
    };
    std::iter::from_fn(next).collect()
}
