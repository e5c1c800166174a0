"""Stored responses with the official client, on `pool stub`."""

import openai
import pytest


@pytest.fixture(scope="module")
def responses(_pool_stub_process):
    with openai.OpenAI(base_url=_pool_stub_process.openai_base_url, api_key="any", max_retries=0) as client:
        yield client.responses


def user(text):
    return {"role": "user", "content": text}


def test_a_stored_turn_is_the_same_as_the_whole_conversation_without_its_old_instructions(responses):
    first = responses.create(model="m", input="My name is Ada.", instructions="Be brief. " * 50)
    *_, end = responses.create(model="m", input="Who am I?", previous_response_id=first.id, stream=True)
    references = [user("My name is Ada."), {"type": "item_reference", "id": first.output[0].id}, user("Who am I?")]
    referring = responses.create(model="m", input=references, store=False)
    plain = responses.create(model="m", input=[references[0], *first.output, references[2]], store=False)
    assert len({(it.output_text, it.usage.input_tokens) for it in (end.response, referring, plain)}) == 1
    assert (responses.retrieve(first.id), responses.retrieve(end.response.id)) == (first, end.response)
    assert end.response.previous_response_id == first.id


def test_input_items_are_listed_in_pages_in_their_full_form(responses):
    first = responses.create(model="m", input=[user("yes"), user("yes"), user("yes")])
    second = responses.create(model="m", input="no", previous_response_id=first.id)
    items = list(responses.input_items.list(second.id, limit=2, order="asc"))
    assert [it.content[0].text for it in items] == ["yes", "yes", "yes", first.output_text, "no"]
    assert list(responses.input_items.list(second.id)) == items[::-1] and len({it.id for it in items}) == 5
    again = responses.create(model="m", input=[{"id": it.id} for it in items], store=False)
    assert again.usage.input_tokens == second.usage.input_tokens


def test_a_deleted_or_unstored_response_is_not_found_and_later_turns_live_on(responses):
    first, unstored = (responses.create(model="m", input="Hi", store=store) for store in (True, False))
    second = responses.create(model="m", input="And?", previous_response_id=first.id)
    responses.delete(first.id)
    assert responses.create(model="m", input=None, previous_response_id=second.id).previous_response_id == second.id
    for gone in (first, unstored):
        for use in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                use(gone.id)
        with pytest.raises(openai.BadRequestError, match="Previous response with id") as refusal:
            responses.create(model="m", input="Hi", previous_response_id=gone.id)
        assert refusal.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match="store: false"):
        responses.create(model="m", input=[{"type": "item_reference", "id": unstored.output[0].id}])
    assert responses.create(model="m", input='{"type": "item_reference"}').output_text


@pytest.mark.parametrize("fields", [{"background": True}, {"conversation": "conv_1"}])
def test_what_is_not_supported_is_named(responses, fields):
    with pytest.raises(openai.BadRequestError, match=f"does not support .?'{next(iter(fields))}"):
        responses.create(model="m", input="Hi", **fields)


def test_references_cannot_multiply_into_a_request_over_the_limit(responses):
    stored = responses.create(model="m", input=[{"type": "message", "id": "big", **user("word " * 2000)}])
    with pytest.raises(openai.APIStatusError, match="32 MiB") as refusal:
        responses.create(model="m", input=[{"type": "item_reference", "id": "big"}] * 4000)
    assert refusal.value.status_code == 413 and responses.retrieve(stored.id)
