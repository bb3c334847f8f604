//! Plots as inline SVG.

use super::table::seconds;

const ROW_HEIGHT: usize = 22;
const LABEL_WIDTH: f64 = 200.0;
const LABEL_CHARS: usize = 30;
const WIDTH: f64 = 480.0;
/// The area of a wide plot.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 700.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = 290.0;
/// Hues that are this far apart never repeat.
const GOLDEN_ANGLE: f64 = 137.5;

pub struct Series<'a, T> {
    pub name: &'a str,
    /// The policy's position; none for the limit.
    pub position: Option<usize>,
    pub value: T,
}

impl<T> Series<'_, T> {
    /// The series' colour, as SVG attributes.
    fn colour(&self) -> String {
        let of = |at: usize| {
            format!(r#"style="color:oklch({}% 0.16 {:.0})""#, [58, 72][at / 3 % 2], 255.0 + at as f64 * GOLDEN_ANGLE)
        };
        self.position.map_or(r#"class="limit""#.to_owned(), of)
    }

    /// A long label loses its middle, and keeps the policy's name and its last setting.
    fn label(&self, x: f64, y: usize) -> String {
        let (name, settings) = self.name.split_at(self.name.find(' ').unwrap_or(self.name.len()));
        let name = name.rsplit('/').next().unwrap_or(name);
        let settings: Vec<_> = settings.chars().collect();
        let excess = settings.len().saturating_sub(LABEL_CHARS.saturating_sub(name.chars().count()).max(6));
        let short = format!("{name}{}{}", if excess > 0 { " …" } else { "" }, String::from_iter(&settings[excess..]));
        let short = escape(&short);
        let whole = escape(self.name);
        format!(r#"<text x="{x}" y="{y}" text-anchor="end">{short}<title>{whole}</title></text>"#)
    }

    fn curve(&self, points: impl Iterator<Item = (f64, f64)>) -> Curve {
        let points: Vec<_> = points.map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let colour = self.colour();
        let name = escape(self.name);
        let steps = if points.is_empty() { String::new() } else { format!("M{}", points.join(" ")) };
        Curve {
            line: format!(r#"<g class="curve"><path {colour} d="{steps}"/><title>{name}</title></g>"#),
            key: format!(
                r#"<span><svg width="28" height="10" aria-hidden="true"><path {colour} d="M0 5h28"/></svg>{name}</span>"#
            ),
        }
    }
}

/// A line through some points, and its entry in the key. The key is outside the plot, which may have to be scrolled.
struct Curve {
    line: String,
    key: String,
}

/// Whole powers of ten around some times.
struct Decades {
    /// The exponents of the ends.
    low: f64,
    high: f64,
}

impl Decades {
    fn around(times: impl Iterator<Item = f64> + Clone) -> Self {
        let exponents = times.filter(|ms| ms.is_finite()).map(|ms| ms.max(1.0).log10());
        let low = exponents.clone().fold(12.0, f64::min).floor();
        Self { low, high: exponents.fold(low + 1.0, f64::max).ceil() }
    }

    fn share(&self, ms: f64) -> f64 {
        (ms.max(1.0).log10() - self.low) / (self.high - self.low)
    }

    /// Each tick's share of the axis, and its label.
    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        (self.low as i32..=self.high as i32)
            .map(|exponent| 10f64.powi(exponent))
            .map(|ms| (self.share(ms), seconds(ms).replace(".000", "")))
    }
}

fn point(across: f64, up: f64) -> (f64, f64) {
    (LEFT + across * (RIGHT - LEFT), BOTTOM - up * (BOTTOM - TOP))
}

fn wide(
    title: &str,
    across: impl Iterator<Item = (f64, String)>,
    up: impl Iterator<Item = (f64, String)>,
    curves: Vec<Curve>,
) -> String {
    let across = across.map(|(share, text)| {
        let (x, _) = point(share, 0.0);
        format!(r#"<path class="grid" d="M{x:.1} {BOTTOM}V{TOP}"/><text x="{x:.1}" y="{BOTTOM}" dy="18" text-anchor="middle">{text}</text>"#)
    });
    let up = up.map(|(share, text)| {
        let (_, y) = point(0.0, share);
        format!(r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/><text x="{LEFT}" y="{y:.1}" dx="-6" dy="4" text-anchor="end">{text}</text>"#)
    });
    let key: String = curves.iter().map(|curve| &*curve.key).collect();
    // In reverse, so that the first is drawn on top.
    let content: String = across.chain(up).chain(curves.into_iter().rev().map(|curve| curve.line)).collect();
    let plot = svg(title, RIGHT + 30.0, BOTTOM as usize + 26, &content);
    format!(
        r#"<figure class="wide"><figcaption>{title}</figcaption><div class="key">{key}</div><div class="scroll">{plot}</div></figure>"#
    )
}

pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn svg(title: &str, width: f64, height: usize, content: &str) -> String {
    format!("<svg viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"{title}\">{content}</svg>\n")
}

/// One row for each series: its name, and what `draw` gives for it at that height.
fn rows<T>(title: &str, series: &[Series<T>], draw: impl Fn(&Series<T>, usize) -> String) -> String {
    let row = |(row, series): (usize, &Series<T>)| {
        let top = row * ROW_HEIGHT;
        series.label(LABEL_WIDTH - 8.0, top + 15) + &draw(series, top + 3)
    };
    let plot = svg(title, WIDTH, series.len() * ROW_HEIGHT, &series.iter().enumerate().map(row).collect::<String>());
    format!("<figure><figcaption>{title}</figcaption>{plot}</figure>")
}

pub fn bars(title: &str, series: &[Series<f64>], show: fn(f64) -> String) -> String {
    let most = series.iter().map(|series| series.value).fold(f64::MIN_POSITIVE, f64::max);
    rows(title, series, |series, y| {
        let length = series.value / most * (WIDTH - LABEL_WIDTH - 80.0);
        let colour = series.colour();
        let x = LABEL_WIDTH + length + 6.0;
        let baseline = y + 12;
        let value = show(series.value);
        format!(
            "<rect {colour} x=\"{LABEL_WIDTH}\" y=\"{y}\" width=\"{length:.1}\" height=\"16\"/>\
             <text x=\"{x:.1}\" y=\"{baseline}\">{value}</text>"
        )
    })
}

/// Each worker's part of the requests, busiest first.
pub fn shares(title: &str, series: &[Series<&[u64]>]) -> String {
    rows(title, series, |series, y| {
        let mut counts = series.value.to_vec();
        counts.sort_by(|a, b| b.cmp(a));
        let colour = series.colour();
        let all = counts.iter().sum::<u64>() as f64;
        let mut parts = String::new();
        let mut left = LABEL_WIDTH;
        for count in counts.into_iter().take_while(|&count| count > 0) {
            let length = count as f64 / all * (WIDTH - LABEL_WIDTH);
            let width = (length - 2.0).max(length / 2.0);
            parts += &format!(r#"<rect {colour} x="{left:.2}" y="{y}" width="{width:.2}" height="16"/>"#);
            left += length;
        }
        parts
    })
}

/// The share of requests within each time, on a logarithmic axis. Values are the percentiles from 0 to 100.
pub fn distribution(title: &str, series: &[Series<&[f64]>]) -> String {
    let times = Decades::around(series.iter().flat_map(|series| series.value).copied());
    let curves = series.iter().map(|series| {
        series.curve(
            series.value.iter().zip(0..).map(|(ms, percent)| point(times.share(*ms), f64::from(percent) / 100.0)),
        )
    });
    let quarters = (0..=100).step_by(25).map(|percent| (f64::from(percent) / 100.0, format!("{percent}%")));
    wide(title, times.ticks(), quarters, curves.collect())
}

/// The time that a fleet of one size gave.
pub struct SizePoint {
    pub workers: f64,
    pub ms: f64,
}

/// A time for each number of workers, on logarithmic axes, with the limit as a line.
pub fn sizes(title: &str, series: &[Series<Vec<SizePoint>>], limit_ms: f64) -> String {
    let all = || series.iter().flat_map(|series| &series.value);
    let times = Decades::around(all().map(|size| size.ms).chain([limit_ms]));
    let least = all().map(|size| size.workers).fold(f64::MAX, f64::min);
    let most = all().map(|size| size.workers).fold(least + 1.0, f64::max);
    let share = |workers: f64| (workers / least).ln() / (most / least).ln();
    let mut tried: Vec<_> = all().map(|size| size.workers).collect();
    tried.sort_by(f64::total_cmp);
    tried.dedup_by(|next, kept| share(*next) - share(*kept) < 0.04);
    let curves = series.iter().map(|series| {
        let finite = series.value.iter().filter(|size| size.ms.is_finite());
        series.curve(finite.map(|size| point(share(size.workers), times.share(size.ms))))
    });
    let limit = Series { name: "SLO", position: None, value: () }
        .curve([0.0, 1.0].into_iter().map(|at| point(at, times.share(limit_ms))));
    wide(
        title,
        tried.iter().map(|workers| (share(*workers), workers.to_string())),
        times.ticks(),
        curves.chain([limit]).collect(),
    )
}
