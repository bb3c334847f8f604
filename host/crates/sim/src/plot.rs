//! Plots as inline SVG. Colours come from the page's style, by the class of each series.

use super::report::seconds;

/// The style has this many colours. Later series repeat them, dashed.
const COLOURS: usize = 8;
const ROW_HEIGHT: usize = 22;
const LABEL_WIDTH: f64 = 150.0;
const LABEL_CHARS: usize = 22;
const WIDTH: f64 = 480.0;

pub struct Series<'a, T> {
    pub name: &'a str,
    /// The policy's position; none for the limit.
    pub position: Option<usize>,
    pub value: T,
}

impl<T> Series<'_, T> {
    fn class(&self) -> String {
        match self.position {
            Some(position) => format!("c{}{}", position % COLOURS, if position < COLOURS { "" } else { " dashed" }),
            None => "limit dashed".to_owned(),
        }
    }

    /// A long name keeps its end, where its settings and its warning mark are.
    fn label(&self, x: f64, y: usize, anchor: &str) -> String {
        let excess = self.name.chars().count().saturating_sub(LABEL_CHARS);
        let short: String = (excess > 0).then_some('…').into_iter().chain(self.name.chars().skip(excess)).collect();
        let (short, whole) = (escape(&short), escape(self.name));
        format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{short}<title>{whole}</title></text>"#)
    }
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn figure(title: &str, width: f64, height: usize, content: &str) -> String {
    let class = if width > WIDTH { "wide" } else { "narrow" };
    format!(
        "<figure class=\"{class}\"><figcaption>{title}</figcaption>\
         <svg viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"{title}\">{content}</svg></figure>\n"
    )
}

/// One row for each series: its name, and what `draw` gives for it at that height.
fn rows<T>(title: &str, series: &[Series<T>], draw: impl Fn(&Series<T>, usize) -> String) -> String {
    let row = |(row, series): (usize, &Series<T>)| {
        let top = row * ROW_HEIGHT;
        series.label(LABEL_WIDTH - 8.0, top + 15, "end") + &draw(series, top + 3)
    };
    figure(title, WIDTH, series.len() * ROW_HEIGHT, &series.iter().enumerate().map(row).collect::<String>())
}

pub fn bars(title: &str, series: &[Series<f64>], show: fn(f64) -> String) -> String {
    let most = series.iter().map(|series| series.value).fold(f64::MIN_POSITIVE, f64::max);
    rows(title, series, |series, y| {
        let length = series.value / most * (WIDTH - LABEL_WIDTH - 80.0);
        let (class, x, baseline, value) = (series.class(), LABEL_WIDTH + length + 6.0, y + 12, show(series.value));
        format!(
            "<rect class=\"{class}\" x=\"{LABEL_WIDTH}\" y=\"{y}\" width=\"{length:.1}\" height=\"16\"/>\
             <text x=\"{x:.1}\" y=\"{baseline}\">{value}</text>"
        )
    })
}

/// Each worker's part of the requests, busiest first.
pub fn shares(title: &str, series: &[Series<&[u64]>]) -> String {
    rows(title, series, |series, y| {
        let mut counts = series.value.to_vec();
        counts.sort_by(|a, b| b.cmp(a));
        let (class, all, mut x) = (series.class(), counts.iter().sum::<u64>() as f64, LABEL_WIDTH);
        let part = |&count: &u64| {
            let (left, length) = (x, count as f64 / all * (WIDTH - LABEL_WIDTH));
            x += length;
            let width = (length - 2.0).max(length / 2.0);
            format!(r#"<rect class="{class}" x="{left:.2}" y="{y}" width="{width:.2}" height="16"/>"#)
        };
        counts.iter().take_while(|&&count| count > 0).map(part).collect()
    })
}

/// The share of requests within each time, on a logarithmic axis. Values are the percentiles from 0 to 100.
pub fn distribution(title: &str, series: &[Series<&[f64]>]) -> String {
    const LEFT: f64 = 44.0;
    const RIGHT: f64 = 740.0;
    const BOTTOM: f64 = 290.0;
    let exponents = || series.iter().flat_map(|series| series.value).map(|ms| ms.max(1.0).log10());
    let least = exponents().fold(f64::MAX, f64::min).floor();
    let most = exponents().fold(least + 1.0, f64::max).ceil();
    let x = |ms: f64| LEFT + (ms.max(1.0).log10() - least) / (most - least) * (RIGHT - LEFT);
    let y = |percent: usize| BOTTOM - percent as f64 * 2.8;

    let mut content = String::new();
    for percent in (0..=100).step_by(25) {
        let (y, x) = (y(percent), LEFT - 6.0);
        content += &format!(r#"<path class="grid" d="M{LEFT} {y}H{RIGHT}"/>"#);
        content += &format!(r#"<text x="{x}" y="{y}" dy="4" text-anchor="end">{percent}%</text>"#);
    }
    for ms in (least as i32..=most as i32).map(|exponent| 10f64.powi(exponent)) {
        let (x, time) = (x(ms), seconds(ms).replace(".000", ""));
        content += &format!(r#"<path class="grid" d="M{x:.1} {BOTTOM}V{}"/>"#, y(100));
        content += &format!(r#"<text x="{x:.1}" y="{BOTTOM}" dy="18" text-anchor="middle">{time}</text>"#);
    }
    // In reverse, so that the first policy is drawn on top.
    for (row, series) in series.iter().enumerate().rev() {
        let point = |(percent, &ms): (usize, &f64)| format!("{:.1},{:.1} ", x(ms), y(percent));
        let (points, key_y) = (series.value.iter().enumerate().map(point).collect::<String>(), 14 + row * ROW_HEIGHT);
        let (class, key_x) = (series.class(), RIGHT + 30.0);
        content += &format!(r#"<g class="curve"><path class="{class}" d="M{points}M{key_x} {key_y}h28"/>"#);
        content += &(series.label(key_x + 36.0, key_y + 4, "start") + "</g>");
    }
    figure(title, 2.0 * WIDTH + 32.0, (series.len() * ROW_HEIGHT + 10).max(BOTTOM as usize + 26), &content)
}
