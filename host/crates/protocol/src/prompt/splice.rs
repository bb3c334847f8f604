//! Sets and removes members of a body by editing its bytes, so that all else reaches the engine as it was sent.

use bytes::Bytes;

use super::json::{Document, Value};

/// A change to the member at a path of keys. Where a parent is a list, it applies to each object in that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Edit<'a> {
    /// Gives the member, and each duplicate of it, this JSON text, or appends it. A parent that is absent or null
    /// becomes an object; a scalar stays, for the engine to refuse.
    Set(&'a [&'a str], &'a str),
    Remove(&'a [&'a str]),
    /// Puts this text, which needs no escapes, at the start of a string, or of a number, which becomes one.
    Prefix(&'a [&'a str], &'a str),
    /// Puts `most` in place of any value but a number from 0 to that. Only with `adds` does that include null and absence.
    /// A cap must come after all other edits of the member.
    Cap {
        path: &'a [&'a str],
        most: u64,
        adds: bool,
    },
}

impl<'a> Edit<'a> {
    /// The path's first key, and the edit as seen from that key's value.
    fn descend(self) -> Option<(&'a str, Edit<'a>)> {
        match self {
            Edit::Set(path, json) => path.split_first().map(|(key, rest)| (*key, Edit::Set(rest, json))),
            Edit::Remove(path) => path.split_first().map(|(key, rest)| (*key, Edit::Remove(rest))),
            Edit::Prefix(path, text) => path.split_first().map(|(key, rest)| (*key, Edit::Prefix(rest, text))),
            Edit::Cap { path, most, adds } => {
                path.split_first().map(|(key, path)| (*key, Edit::Cap { path, most, adds }))
            }
        }
    }
}

impl Document {
    /// The JSON with `edits` applied in order and every other byte kept; none unless it is an object.
    pub fn splice(&self, edits: &[Edit<'_>]) -> Option<Bytes> {
        // Room for the usual additions, so that a large body is copied once.
        const HEADROOM: usize = 512;
        let root = self.root();
        if !root.is_object() {
            return None;
        }
        let added: usize = edits.iter().map(|edit| if let Edit::Set(_, json) = edit { json.len() } else { 0 }).sum();
        let mut out = Vec::with_capacity(root.raw().len() + added + HEADROOM);
        write_object(Some(root), edits, &mut out);
        Some(out.into())
    }
}

/// The edits of one key, as seen from its value.
struct Target<'a> {
    key: &'a str,
    edits: Vec<Edit<'a>>,
    present: bool,
}

fn targets<'a>(edits: &[Edit<'a>]) -> Vec<Target<'a>> {
    let mut targets: Vec<Target<'a>> = Vec::new();
    for (key, edit) in edits.iter().filter_map(|edit| edit.descend()) {
        match targets.iter_mut().find(|target| target.key == key) {
            Some(target) => target.edits.push(edit),
            None => targets.push(Target { key, edits: vec![edit], present: false }),
        }
    }
    targets
}

/// Writes `object`, or a new one, with the edits applied.
fn write_object(object: Option<Value<'_>>, edits: &[Edit<'_>], out: &mut Vec<u8>) {
    let mut targets = targets(edits);
    let (raw, base) = object.map_or((&b"{}"[..], 0), |object| (object.raw(), object.range().start));
    out.push(b'{');
    let empty = out.len();
    let mut read = 1;
    for (key, value) in object.into_iter().flat_map(Value::members) {
        let before = out.len();
        // The comma, white space, key and colon. When all members before are gone, the comma goes too.
        let lead_start = if before == empty && read > 1 { key.range().start - base } else { read };
        out.extend_from_slice(&raw[lead_start..value.range().start - base]);
        read = value.range().end - base;
        match targets.iter_mut().find(|target| key.is(target.key)) {
            None => out.extend_from_slice(value.raw()),
            Some(target) => {
                target.present = true;
                if !write_value(Some(value), &target.edits, out) {
                    out.truncate(before);
                }
            }
        }
    }

    for target in targets.iter().filter(|target| !target.present) {
        let before = out.len();
        let comma = if before == empty { "" } else { "," };
        out.extend_from_slice(format!("{comma}{}:", serde_json::Value::from(target.key)).as_bytes());
        if !write_value(None, &target.edits, out) {
            out.truncate(before);
        }
    }
    out.extend_from_slice(&raw[read..]);
}

/// Writes a list with the edits applied to each of its objects.
fn write_each(list: Value<'_>, edits: &[Edit<'_>], out: &mut Vec<u8>) {
    let (raw, base) = (list.raw(), list.range().start);
    let mut read = 0;
    for object in list.elements().filter(|element| element.is_object()) {
        out.extend_from_slice(&raw[read..object.range().start - base]);
        write_object(Some(object), edits, out);
        read = object.range().end - base;
    }
    out.extend_from_slice(&raw[read..]);
}

/// Writes what the edits make of a member's value. Returns false when they leave none.
fn write_value(value: Option<Value<'_>>, edits: &[Edit<'_>], out: &mut Vec<u8>) -> bool {
    if let ([Edit::Prefix([], text)], Some(value)) = (edits, value) {
        match value.raw() {
            [b'"', rest @ ..] => out.extend([b"\"", text.as_bytes(), rest].concat()),
            number @ [b'-' | b'0'..=b'9', ..] => out.extend([b"\"", text.as_bytes(), number, b"\""].concat()),
            other => out.extend_from_slice(other),
        }
        return true;
    }

    if let [earlier @ .., Edit::Cap { path: [], most, adds }] = edits {
        let start = out.len();
        let is_present = write_value(value, earlier, out);
        let written = str::from_utf8(&out[start..]).unwrap_or_default();
        let stays = match written.trim_matches('"').parse::<f64>() {
            Ok(number) => (0.0..=*most as f64).contains(&number),
            Err(_) => !adds && matches!(written, "" | "null"),
        };
        if !stays {
            out.truncate(start);
            out.extend_from_slice(most.to_string().as_bytes());
        }
        return is_present || !stays;
    }

    // An edit of the whole value undoes those before it.
    if let Some(last) = edits.iter().rposition(|edit| edit.descend().is_none()) {
        let later = &edits[last + 1..];
        let Edit::Set(_, json) = edits[last] else { return write_value(None, later, out) };
        if !later.is_empty()
            && let Ok(document) = Document::parse(Bytes::copy_from_slice(json.as_bytes()))
        {
            return write_value(Some(document.root()), later, out);
        }
        out.extend_from_slice(json.as_bytes());
        return true;
    }

    let sets = edits.iter().any(|edit| matches!(edit, Edit::Set(..) | Edit::Cap { adds: true, .. }));
    match value {
        Some(object) if object.is_object() => write_object(value, edits, out),
        Some(list) if list.is_array() => write_each(list, edits, out),
        Some(other) if !(sets && other.is_null()) => out.extend_from_slice(other.raw()),
        None if !sets => return false,
        _ => write_object(None, edits, out),
    }
    true
}
