#include "kvq/Bundle/JsonField.h"

#include "kvq/Support/TextCheck.h"

#include <nlohmann/json.hpp>

#include <stdexcept>

namespace kvq::bundle {

using nlohmann::json;

/// In ASCII, because what is not JSON may not be UTF-8 either.
static std::string shorten(std::string text, size_t longest) {
  if (text.size() > longest)
    text.replace(longest, text.size(), "...");
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

JsonField JsonField::parse(std::string_view text, std::string name) {
  if (const std::optional<std::string> defect = findTextDefect(text))
    throw std::runtime_error(*defect);
  try {
    return {std::make_shared<json>(json::parse(text)), std::move(name)};
  } catch (const json::exception &error) {
    throw std::runtime_error("not JSON: " + shorten(error.what(), 300));
  }
}

void JsonField::expect(bool holds, const std::string &expected) const {
  if (holds)
    return;
  std::string actual = value->is_structured()
                           ? std::string("an ") + value->type_name()
                           : shorten(value->dump(-1, ' ', true), 100);
  if (value->is_array())
    actual += " of " + std::to_string(value->size());
  throw std::runtime_error(path + ": expected " + expected + ", got " + actual);
}

bool JsonField::isObject() const { return value->is_object(); }

bool JsonField::has(const std::string &key) const {
  expect(isObject(), "an object");
  return value->contains(key) && !value->at(key).is_null();
}

JsonField JsonField::operator[](const std::string &key) const {
  expect(isObject(), "an object");
  if (!value->contains(key))
    throw std::runtime_error(path + ": the field '" + key + "' is missing");
  return {{value, &value->at(key)}, path + "." + key};
}

std::vector<std::string> JsonField::keys() const {
  expect(isObject(), "an object");
  std::vector<std::string> keys;
  for (const auto &item : value->items())
    if (!item.value().is_null())
      keys.push_back(item.key());
  return keys;
}

std::vector<JsonField> JsonField::elements() const {
  expect(value->is_array(), "an array");
  std::vector<JsonField> fields;
  fields.reserve(value->size());
  for (size_t i = 0; i < value->size(); ++i)
    fields.push_back(
        {{value, &value->at(i)}, path + "[" + std::to_string(i) + "]"});
  return fields;
}

std::vector<JsonField> JsonField::exactly(size_t count) const {
  expect(value->is_array() && value->size() == count,
         "an array of " + std::to_string(count));
  return elements();
}

std::vector<JsonField> JsonField::atMost(size_t count,
                                         const std::string &what) const {
  if (value->is_array() && value->size() > count)
    throw std::runtime_error(path + ": expected at most " +
                             std::to_string(count) + " " + what + ", got " +
                             std::to_string(value->size()));
  return elements();
}

bool JsonField::boolean() const {
  expect(value->is_boolean(), "true or false");
  return value->get<bool>();
}

bool JsonField::isString() const { return value->is_string(); }

const std::string &JsonField::string() const {
  expect(isString(), "a string");
  const auto &text = value->get_ref<const std::string &>();
  // The C interface would end it there.
  expect(text.find('\0') == std::string::npos, "no null character");
  return text;
}

size_t JsonField::oneOf(std::span<const char *const> spellings) const {
  auto found = std::ranges::find(spellings, string());
  if (found == spellings.end())
    expect(false, "one of " + json(spellings).dump());
  return found - spellings.begin();
}

int64_t JsonField::integer(int64_t least, int64_t most) const {
  expect(value->is_number_integer(), "an integer");
  const auto integer = value->get<int64_t>();
  if (integer > most || (value->is_number_unsigned() && integer < 0))
    expect(false, "at most " + std::to_string(most));
  if (integer < least)
    expect(false, "at least " + std::to_string(least));
  return integer;
}

} // namespace kvq::bundle
